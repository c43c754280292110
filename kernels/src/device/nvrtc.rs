//! Finding NVIDIA's run-time compiler, and compiling with it.
//!
//! cudarc loads NVRTC only by name, and once. We must try several paths and check each version
//! against the driver, so the few functions needed are bound here.

use std::env;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;
use parking_lot::Mutex;

use super::Program;
use super::gpu::unavailable;
use crate::{Error, Result};

const VERSIONS: [u32; 2] = [13, 12];
/// Names the library itself, and turns the search off.
const OVERRIDE: &str = "DATAFUSION_CUDA_NVRTC";

/// The folders from which the Python that loaded this library imports packages.
static PYTHON_PATH: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

type Unit = *mut c_void;
type Text = *const c_char;
type Texts = *const Text;
type GetSize = unsafe extern "C" fn(Unit, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Unit, *mut u8) -> c_int;

/// A loaded NVRTC. It needs no GPU.
pub struct Nvrtc {
    path: PathBuf,
    version: (u32, u32),
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(*mut Unit, Text, Text, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Unit, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Unit) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
}

impl Nvrtc {
    /// The first NVRTC whose code a driver for CUDA `driver` loads on a card of this capability.
    pub fn find(driver: u32, (major, minor): (u32, u32)) -> Result<Self> {
        // A second thread must not find the library by name before its companion is loaded.
        static SEARCH: Mutex<()> = Mutex::new(());
        let _alone = SEARCH.lock();
        let mut rejected = Vec::new();
        for path in candidates() {
            let Ok(nvrtc) = Self::load(&path) else {
                continue;
            };
            let architecture = (10 * major + minor) as c_int;
            if nvrtc.version.0 > driver {
                rejected.push(format!("{} is newer than the driver", path.display()));
            } else if !nvrtc.architectures.contains(&architecture) {
                rejected.push(format!("{} is older than the GPU", path.display()));
            } else {
                return Ok(nvrtc);
            }
        }
        let reason = match env::var_os(OVERRIDE) {
            _ if !rejected.is_empty() => format!("no NVRTC fits: {}", rejected.join(", ")),
            Some(path) => format!("{OVERRIDE} names {}, which is no NVRTC", path.display()),
            None => "the CUDA compiler NVRTC was not found".into(),
        };
        let wheel = if driver > 12 { "" } else { "-cu12" };
        let remedy = format!(
            "Run `pip install nvidia-cuda-nvrtc{wheel}`, or set CUDA_HOME to a CUDA toolkit, \
             or {OVERRIDE} to the library"
        );
        Err(unavailable(&reason, &remedy))
    }

    /// Has later searches look for NVIDIA's wheels in these `site-packages` folders.
    pub fn set_python_path(folders: Vec<PathBuf>) {
        *PYTHON_PATH.lock() = folders;
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// Machine code for one compute capability. Unlike PTX, it loads on an older minor driver.
    pub fn compile(&self, program: &Program, capability: (u32, u32)) -> Result<Vec<u8>> {
        let main = Strings::new([program.source.code, program.name()]);
        let names = Strings::new(program.headers().map(|header| header.0));
        let headers = Strings::new(program.headers().map(|header| header.1));
        let options = Strings::new(program.all_options(capability));
        let failed = |log| Error::Compile {
            program: program.name(),
            log,
        };
        let mut unit = ptr::null_mut();
        // SAFETY: every string outlives the calls, each count is its list's length, and the unit
        // is destroyed once, after its last use.
        unsafe {
            let status = (self.create)(
                &mut unit,
                main.pointers[0],
                main.pointers[1],
                names.count(),
                headers.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            if status != 0 {
                return Err(failed(format!("NVRTC status {status}")));
            }
            let status = (self.compile)(unit, options.count(), options.pointers.as_ptr());
            let (size_of, read) = if status == 0 { self.cubin } else { self.log };
            let mut size = 0;
            size_of(unit, &mut size);
            let mut bytes = vec![0; size];
            read(unit, bytes.as_mut_ptr());
            (self.destroy)(&mut unit);
            match status {
                0 => Ok(bytes),
                _ => Err(failed(String::from_utf8_lossy(&bytes).replace('\0', ""))),
            }
        }
    }

    fn load(path: &Path) -> Result<Self, libloading::Error> {
        type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: the signatures are those of nvrtc.h, and the library is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(Library::new(path)?);
            let (mut major, mut minor, mut count) = (0, 0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            library.get::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.get::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            // NVRTC opens this by name, which fails off the loader's path unless it is loaded.
            let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
            mem::forget(Library::new(&builtins));
            Ok(Self {
                path: path.into(),
                version: (major as u32, minor as u32),
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (
                    *library.get("nvrtcGetProgramLogSize")?,
                    *library.get("nvrtcGetProgramLog")?,
                ),
                cubin: (
                    *library.get("nvrtcGetCUBINSize")?,
                    *library.get("nvrtcGetCUBIN")?,
                ),
            })
        }
    }
}

/// Where NVRTC may be, in order: the wheels of the Python that runs us, the loader's path, CUDA
/// toolkits, then the wheels of other Pythons.
fn candidates() -> Vec<PathBuf> {
    if let Some(path) = env::var_os(OVERRIDE) {
        return vec![path.into()];
    }
    let from = |name| env::var_os(name).map(PathBuf::from);
    let wheels = |site: &PathBuf| {
        ["cu13", "cuda_nvrtc"].map(|package| site.join(format!("nvidia/{package}/lib")))
    };
    let mut folders: Vec<_> = PYTHON_PATH.lock().iter().flat_map(wheels).collect();
    folders.push(PathBuf::new());
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].map(from);
    for toolkit in toolkits
        .into_iter()
        .flatten()
        .chain(["/usr/local/cuda".into()])
    {
        folders.extend([toolkit.join("lib64"), toolkit.join("lib")]);
    }
    // A Python installation is the parent of a folder on PATH, or one of these.
    let path = env::var_os("PATH").unwrap_or_default();
    let pythons = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .map(from)
        .into_iter()
        .chain(env::split_paths(&path).map(|bin| bin.parent().map(Path::to_path_buf)))
        .chain([env::home_dir().map(|home| home.join(".local"))]);
    for python in pythons.flatten().filter(|python| python.is_absolute()) {
        let root = glob::Pattern::escape(&python.to_string_lossy());
        let sites = glob::glob(&format!("{root}/lib/python3*/*-packages"));
        folders.extend(
            sites
                .into_iter()
                .flatten()
                .flatten()
                .flat_map(|site| wheels(&site)),
        );
    }
    let files = |folder: PathBuf| VERSIONS.map(|major| folder.join(format!("libnvrtc.so.{major}")));
    folders.into_iter().flat_map(files).collect()
}

/// A list of C strings.
struct Strings {
    pointers: Vec<Text>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let to_c = |text| CString::new(text).expect("kernel source holds no NUL");
        let owned: Vec<CString> = texts.into_iter().map(to_c).collect();
        Self {
            pointers: owned.iter().map(|text| text.as_ptr()).collect(),
            _owned: owned,
        }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}

//! Compiled kernels on disk. A cache that is missing, damaged or read-only only costs time.
//!
//! A file is named by the hash of all that went into it, and holds a checksum, then the code.
//! The code will run with the user's rights, so a file that another user could have written is a miss.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use twox_hash::XxHash3_128;

use super::{Nvrtc, Program};
use crate::Result;

/// The machine code of `program`, from the cache or else from the compiler.
pub(super) fn cubin(nvrtc: &Nvrtc, program: &Program, capability: (u32, u32)) -> Result<Vec<u8>> {
    let headers: Vec<_> = program.headers().collect();
    let options = program.all_options(capability);
    let inputs = (nvrtc.version(), program.source.code, headers, options);
    let hash = XxHash3_128::oneshot(format!("{inputs:?}").as_bytes());
    let path = folder().map(|folder| folder.join(format!("{}-{hash:032x}.bin", program.name())));
    if let Some(code) = path.as_deref().and_then(read) {
        return Ok(code);
    }
    let code = nvrtc.compile(program, capability)?;
    if let Some(path) = path {
        write(&path, &code).ok();
    }
    Ok(code)
}

fn folder() -> Option<PathBuf> {
    match env::var_os("DATAFUSION_CUDA_CACHE_DIR") {
        Some(folder) => Some(folder.into()),
        None => Some(dirs::cache_dir()?.join("datafusion-cuda")),
    }
}

fn checksum(code: &[u8]) -> [u8; 16] {
    XxHash3_128::oneshot(code).to_le_bytes()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let (mut file, mut bytes) = (fs::File::open(path).ok()?, Vec::new());
    is_private(&file.metadata().ok()?).then_some(())?;
    file.read_to_end(&mut bytes).ok()?;
    let (stored, code) = bytes.split_first_chunk()?;
    (*stored == checksum(code)).then(|| code.to_vec())
}

#[cfg(unix)]
fn is_private(file: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: the call has no preconditions.
    file.uid() == unsafe { libc::geteuid() } && file.mode() & 0o022 == 0
}

#[cfg(not(unix))]
fn is_private(_: &fs::Metadata) -> bool {
    true
}

/// Writes by renaming, so that other processes see a whole file or none.
fn write(path: &Path, code: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(code))?;
    file.write_all(code)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel.bin");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for length in [0, 8, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None);
        }
    }

    #[cfg(unix)]
    #[test]
    fn only_its_user_can_change_it() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel.bin");
        write(&path, b"machine code").unwrap();
        for path in [&path, &folder.path().join("new")] {
            assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
        }
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!(read(&path), None);
    }

    #[test]
    fn writers_that_share_it_leave_whole_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("kernel.bin");
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..50 {
                        write(path, &[byte; 50_000]).unwrap();
                        assert_eq!(read(path).unwrap().len(), 50_000);
                    }
                });
            }
        });
    }
}

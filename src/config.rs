//! The `cuda.*` settings.

use std::any::Any;
use std::hash::{Hash, Hasher};

use datafusion::common::{config_datafusion_err, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::error::Result;
use datafusion_cuda_kernels::device::{Budget, Gpu, Job, Placement};

/// A session's `cuda.*` settings, as a DataFusion configuration extension.
///
/// Change them with `SET cuda.device = 'gpu'`, or from Rust with
/// `SessionConfig::with_option_extension(CudaOptions::default().with_device(Placement::Gpu))`.
/// The defaults come from the environment: `DATAFUSION_CUDA_DEVICE` and so on.
#[derive(Debug, Clone)]
pub struct CudaOptions {
    settings: Settings,
    /// Settings whose environment variable was refused, and why. [`Default`] cannot fail, so
    /// queries report these until the setting is given another value.
    refused: Vec<(&'static str, String)>,
}

impl CudaOptions {
    /// `cuda.device`: where work runs.
    pub fn device(&self) -> Placement {
        self.settings.device
    }

    /// `cuda.memory_limit`: the cap on the session's device memory, in bytes.
    pub fn memory_limit(&self) -> Option<usize> {
        self.settings.budget.limit()
    }

    /// `cuda.rewrite`: whether DataFusion's own functions and plans are replaced.
    pub fn rewrite(&self) -> bool {
        self.settings.rewrite
    }

    /// `cuda.recall`: the share of true neighbours that plain SQL over an index must find.
    pub fn recall(&self) -> f64 {
        self.settings.recall
    }

    /// `cuda.ordinal`: which of the visible GPUs the process is to use.
    pub fn ordinal(&self) -> Option<u16> {
        self.settings.ordinal
    }

    #[must_use]
    pub fn with_ordinal(mut self, ordinal: Option<u16>) -> Self {
        self.settings.ordinal = ordinal;
        self.given(ORDINAL.name);
        self
    }

    #[must_use]
    pub fn with_device(mut self, device: Placement) -> Self {
        self.settings.device = device;
        self.given(DEVICE.name);
        self
    }

    #[must_use]
    pub fn with_memory_limit(mut self, bytes: Option<usize>) -> Self {
        self.settings.budget = self.settings.budget.with_limit(bytes);
        self.given(MEMORY_LIMIT.name);
        self
    }

    #[must_use]
    pub fn with_rewrite(mut self, rewrite: bool) -> Self {
        self.settings.rewrite = rewrite;
        self.given(REWRITE.name);
        self
    }

    pub(crate) fn with_new_account(&self) -> Self {
        let mut options = self.clone();
        options.settings.budget = Budget::default().with_limit(self.memory_limit());
        options
    }

    fn given(&mut self, name: &str) {
        self.refused.retain(|(refused, _)| *refused != name);
    }
}

impl Default for CudaOptions {
    fn default() -> Self {
        let mut settings = Settings::built_in();
        let mut refused = Vec::new();
        for setting in SETTINGS {
            let variable = setting.variable();
            let value = std::env::var_os(&variable).unwrap_or_default();
            let value = value.to_string_lossy();
            if !value.is_empty() && (setting.write)(&mut settings, &value).is_none() {
                refused.push((setting.name, setting.refusal(&variable, &value)));
            }
        }
        Self { settings, refused }
    }
}

impl ConfigExtension for CudaOptions {
    const PREFIX: &'static str = "cuda";
}

impl ExtensionOptions for CudaOptions {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let Some(setting) = SETTINGS.iter().find(|setting| setting.name == name) else {
            let known = SETTINGS.map(Setting::key).join(", ");
            return config_err!("there is no setting cuda.{name}; the settings are {known}");
        };
        let mut changed = self.settings.clone();
        (setting.write)(&mut changed, value)
            .ok_or_else(|| config_datafusion_err!("{}", setting.refusal(&setting.key(), value)))?;
        if name == ORDINAL.name {
            changed.select_gpu()?;
        }
        self.settings = changed;
        self.given(name);
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |setting: &Setting| ConfigEntry {
            key: setting.key(),
            value: Some((setting.read)(&self.settings)),
            description: setting.description,
        };
        SETTINGS.map(entry).into()
    }
}

/// The settings as they stood when a query was planned. Plan nodes and functions hold a copy.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub device: Placement,
    pub rewrite: bool,
    pub recall: f64,
    pub budget: Budget,
    pub ordinal: Option<u16>,
    pub distribute: Distribute,
}

/// Which inputs are spread over a session's workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Distribute {
    Auto,
    Always,
    Never,
}

impl Settings {
    /// A configuration that lacks the extension gives the environment's defaults.
    pub fn of(config: &ConfigOptions) -> Result<Self> {
        let options = config.extensions.get::<CudaOptions>();
        let options = options.cloned().unwrap_or_default();
        match options.refused.first() {
            Some((_, refusal)) => config_err!("{refusal}"),
            None => options.settings.select_gpu().map(|()| options.settings),
        }
    }

    fn select_gpu(&self) -> Result<()> {
        self.ordinal.map_or(Ok(()), |ordinal| {
            Gpu::select(ordinal).map_err(|error| {
                config_datafusion_err!("cuda.ordinal cannot be {ordinal}: {error}")
            })
        })
    }

    /// The settings that go with a plan to another process. That keeps its own GPU, and its own value
    /// for whatever is `auto` here.
    #[cfg(feature = "proto")]
    pub fn exported(&self) -> Vec<(String, String)> {
        let settings = SETTINGS
            .iter()
            .filter(|setting| setting.name != ORDINAL.name);
        let entries = settings.map(|setting| (setting.key(), (setting.read)(self)));
        entries.filter(|(_, value)| value != "auto").collect()
    }

    /// These settings, overridden by what another process [`exported`](Self::exported).
    #[cfg(feature = "proto")]
    pub fn importing(mut self, entries: &[(String, String)]) -> Option<Self> {
        for (key, value) in entries {
            let setting = SETTINGS.iter().find(|setting| setting.key() == *key)?;
            (setting.write)(&mut self, value)?;
        }
        Some(self)
    }

    /// A new piece of work, charged to the session's memory account.
    pub fn job(&self) -> Job {
        Job::new(self.device, self.budget.clone())
    }

    /// The values that hold when the environment is silent.
    pub fn built_in() -> Self {
        Self {
            device: Placement::Auto,
            rewrite: true,
            recall: 1.0,
            budget: Budget::default(),
            ordinal: None,
            distribute: Distribute::Auto,
        }
    }

    fn values(&self) -> impl Eq + Hash + use<> {
        let Self {
            device,
            rewrite,
            recall,
            budget,
            ordinal,
            distribute,
        } = self;
        (
            *device,
            *rewrite,
            recall.to_bits(),
            budget.limit(),
            *ordinal,
            *distribute,
        )
    }
}

/// The environment's defaults, for a function that no rule has configured.
impl Default for Settings {
    fn default() -> Self {
        CudaOptions::default().settings
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.values() == other.values()
    }
}

impl Eq for Settings {}

impl Hash for Settings {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.values().hash(state);
    }
}

/// One setting as text: what `SET`, `SHOW`, the environment and the reference all go through.
pub(crate) struct Setting {
    name: &'static str,
    pub allowed: &'static str,
    pub description: &'static str,
    pub read: fn(&Settings) -> String,
    /// Gives `None`, and changes nothing, if the text is not allowed.
    write: fn(&mut Settings, &str) -> Option<()>,
}

impl Setting {
    pub fn key(&self) -> String {
        format!("{}.{}", CudaOptions::PREFIX, self.name)
    }

    pub fn variable(&self) -> String {
        format!("DATAFUSION_CUDA_{}", self.name.to_uppercase())
    }

    fn refusal(&self, source: &str, value: &str) -> String {
        format!("{source} cannot be '{value}': use {}", self.allowed)
    }
}

pub(crate) const SETTINGS: [&Setting; 6] = [
    &DEVICE,
    &MEMORY_LIMIT,
    &RECALL,
    &REWRITE,
    &ORDINAL,
    &DISTRIBUTE,
];

const DEVICE: Setting = Setting {
    name: "device",
    allowed: "'auto', 'gpu' or 'cpu'",
    description: "Where work runs. 'auto' places it by size and falls back to the CPU. \
        'gpu' uses the GPU however small the input, and fails if there is none.",
    read: |settings| settings.device.to_string(),
    write: |settings, text| {
        settings.device = text.parse().ok()?;
        Some(())
    },
};

const MEMORY_LIMIT: Setting = Setting {
    name: "memory_limit",
    allowed: "a size such as '512M' or '1.5G', or 'auto'",
    description: "Caps the session's device memory, and reserves none. \
        'auto' leaves only the cap that all sessions share: most of the GPU's free memory.",
    read: |settings| match settings.budget.limit() {
        Some(bytes) => bytes.to_string(),
        None => "auto".to_owned(),
    },
    write: |settings, text| {
        let limit = match text.eq_ignore_ascii_case("auto") {
            true => None,
            false => Some(parse_size(text).ok()?),
        };
        settings.budget = settings.budget.with_limit(limit);
        settings.budget.restart_peak();
        Some(())
    },
};

const RECALL: Setting = Setting {
    name: "recall",
    allowed: "a number above 0 and at most 1",
    description: "The share of true neighbours that ORDER BY distance LIMIT k, and the joins on a \
        distance, must find in an index. With 1 they are exact.",
    read: |settings| settings.recall.to_string(),
    write: |settings, text| {
        let recall = text.parse().ok();
        settings.recall = recall.filter(|&recall| recall > 0.0 && recall <= 1.0)?;
        Some(())
    },
};

const REWRITE: Setting = Setting {
    name: "rewrite",
    allowed: "true or false",
    description: "Whether DataFusion's own functions and plans are replaced by faster ones. \
        With false, SQL that uses none of this extension's functions runs as it does without it.",
    read: |settings| settings.rewrite.to_string(),
    write: |settings, text| {
        settings.rewrite = text.to_ascii_lowercase().parse().ok()?;
        Some(())
    },
};

const ORDINAL: Setting = Setting {
    name: "ordinal",
    allowed: "a number from 0, or 'auto'",
    description: "Which of the visible GPUs the process uses. It uses one, so set this before the \
        GPU starts. 'auto' takes the one that the process has chosen, or else the first.",
    read: |settings| (settings.ordinal).map_or("auto".to_owned(), |ordinal| ordinal.to_string()),
    write: |settings, text| {
        settings.ordinal = match text.eq_ignore_ascii_case("auto") {
            true => None,
            false => Some(text.parse().ok()?),
        };
        Some(())
    },
};

const DISTRIBUTE: Setting = Setting {
    name: "distribute",
    allowed: "'auto', 'always' or 'never'",
    description: "What a session that has workers spreads over them. 'auto' spreads large files \
        and stored indexes. 'always' also spreads small files, and sends tables from memory.",
    read: |settings| format!("{:?}", settings.distribute).to_lowercase(),
    write: |settings, text| {
        settings.distribute = match text.to_ascii_lowercase().as_str() {
            "auto" => Distribute::Auto,
            "always" => Distribute::Always,
            "never" => Distribute::Never,
            _ => return None,
        };
        Some(())
    },
};

/// Reads a number of bytes such as `512M`, `512 MB` or `1.5GiB`. Every unit is a power of 1024,
/// as in DataFusion's own settings.
pub fn parse_size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| config_datafusion_err!("'{text}' is not a size such as 512M or 1.5G"))
}

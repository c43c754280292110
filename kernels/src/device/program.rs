//! CUDA source, and the constants that specialise it.

use std::fmt::Display;

/// A `.cu` file built into the binary. Every source may include `"common.cuh"`.
#[derive(Debug, PartialEq, Eq)]
pub struct Source {
    /// Unique in the crate: loaded kernels are looked up by it.
    pub name: &'static str,
    pub code: &'static str,
    /// The name and text of each header that it includes.
    pub headers: &'static [(&'static str, &'static str)],
}

/// A source and its macro definitions: the unit that is compiled and cached.
#[derive(Debug, Clone)]
pub struct Program {
    pub(super) source: &'static Source,
    pub(super) options: Vec<String>,
}

impl Program {
    pub fn new(source: &'static Source) -> Self {
        Self {
            source,
            options: Vec::new(),
        }
    }

    /// Defines a macro. The value becomes code, so it must never be a user's text.
    pub fn define(self, name: &str, value: impl Display) -> Self {
        self.option(format!("-D{name}={value}"))
    }

    /// Adds a compiler option, such as `--fmad=false`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    pub fn name(&self) -> &'static str {
        self.source.name
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let common = ("common.cuh", include_str!("common.cuh"));
        self.source.headers.iter().copied().chain([common])
    }

    pub(super) fn all_options(&self, (major, minor): (u32, u32)) -> Vec<String> {
        // Hopper's tensor instructions exist only in its architecture-specific target.
        let suffix = if (major, minor) == (9, 0) { "a" } else { "" };
        let fixed = [
            format!("--gpu-architecture=sm_{major}{minor}{suffix}"),
            "--std=c++17".into(),
            "--generate-line-info".into(),
        ];
        [&fixed, &self.options[..]].concat()
    }
}

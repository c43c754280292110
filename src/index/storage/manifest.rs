//! The file that says what one version of an index consists of.
//!
//! Its first line is a JSON object with the format's version and a checksum of the rest, which is JSON too.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The version of everything that an index stores: manifests, rows and the arrays of segments.
pub(crate) const FORMAT_VERSION: u32 = 1;
/// Version numbers are padded to this, so that names sort as the numbers do.
const DIGITS: usize = 20;

#[derive(Serialize, Deserialize)]
struct Header {
    vector_index_format: u32,
    /// Optional only so that a later format is recognised without it.
    crc32: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub version: u64,
    pub properties: Properties,
    /// An Arrow file without rows.
    pub schema: StoredFile,
    pub segments: Vec<StoredSegment>,
}

/// What is fixed when an index is built.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Properties {
    /// Tells an index from a later one at the same location.
    pub id: String,
    pub vector: String,
    pub metric: String,
    /// Text, since JSON has no infinity.
    pub p: Option<String>,
    pub algorithm: String,
    pub segment_rows: usize,
    pub grace_seconds: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredSegment {
    pub files: SegmentFiles,
    /// How many rows are not deleted.
    pub live_rows: u32,
    /// One Boolean column, which is false for a deleted row.
    pub live: Option<StoredFile>,
}

/// The files of a segment that deletes leave alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SegmentFiles {
    pub rows: Vec<StoredFile>,
    pub arrays: Vec<StoredFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredFile {
    pub name: String,
    pub bytes: u64,
    pub crc32: u32,
}

impl Manifest {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let mut body = serde_json::to_vec_pretty(self)?;
        body.push(b'\n');
        let header = serde_json::to_vec(&Header {
            vector_index_format: FORMAT_VERSION,
            crc32: Some(crc32fast::hash(&body)),
        })?;
        Ok([header, body].join(&b'\n'))
    }

    /// The error is what is wrong with the file, to follow its name.
    pub fn decode(bytes: &[u8], version: u64) -> Result<Self, String> {
        let damaged = |cause: &dyn std::fmt::Display| format!("is damaged: {cause}");
        let mut lines = bytes.splitn(2, |&byte| byte == b'\n');
        let (header, body) = (lines.next(), lines.next().unwrap_or_default());
        let header: Header =
            serde_json::from_slice(header.unwrap_or_default()).map_err(|error| damaged(&error))?;
        match header.vector_index_format {
            FORMAT_VERSION => {}
            0 => return Err(damaged(&"there is no format version 0")),
            newer => {
                return Err(format!(
                    "has format version {newer}, but this release reads up to {FORMAT_VERSION}: upgrade datafusion-cuda"
                ));
            }
        }
        if header.crc32 != Some(crc32fast::hash(body)) {
            return Err(damaged(&"its checksum does not match"));
        }
        let manifest: Self = serde_json::from_slice(body).map_err(|error| damaged(&error))?;
        if manifest.version != version {
            return Err(damaged(&format!("it holds version {}", manifest.version)));
        }
        let is_foreign = |file: &&StoredFile| data_version(&file.name).is_none_or(|v| v > version);
        if let Some(file) = manifest.files().find(is_foreign) {
            return Err(damaged(&format!("it lists the file '{}'", file.name)));
        }
        if manifest
            .segments
            .iter()
            .any(|segment| segment.files.rows.is_empty())
        {
            return Err(damaged(&"it lists a segment without files"));
        }
        Ok(manifest)
    }

    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        let segments = self.segments.iter();
        let files = segments.flat_map(|segment| segment.files.iter().chain(&segment.live));
        files.chain([&self.schema])
    }
}

impl SegmentFiles {
    pub fn iter(&self) -> impl Iterator<Item = &StoredFile> {
        self.rows.iter().chain(&self.arrays)
    }
}

pub(super) fn manifest_name(version: u64) -> String {
    format!("{version:0DIGITS$}.json")
}

pub(super) fn manifest_version(name: &str) -> Option<u64> {
    let version = name.strip_suffix(".json")?.parse().ok()?;
    (manifest_name(version) == name && version < u64::MAX).then_some(version)
}

/// A name that no other file has. Only the commit of `version` may add the file to the index.
pub(super) fn data_name(version: u64, extension: &str) -> String {
    format!("{version:0DIGITS$}-{}.{extension}", Uuid::new_v4().simple())
}

/// The version that a file was written for, if [`data_name`] named it.
pub(super) fn data_version(name: &str) -> Option<u64> {
    let (version, rest) = name.split_once('-')?;
    let (id, extension) = rest.split_once('.')?;
    let is_ours = version.len() == DIGITS
        && Uuid::try_parse(id).is_ok()
        && matches!(extension, "arrows" | "json");
    version.parse().ok().filter(|_| is_ours)
}

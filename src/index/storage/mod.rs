//! The files of an index, on an object store.
//!
//! ```text
//! manifests/<version>.json        one for each commit; the highest is the index
//! data/<version>-<id>.arrows      immutable, and named for the commit that adds it
//! ```
//!
//! A change writes and syncs its data files, and then creates the next manifest if no other writer has.

mod commit;
mod ipc;
pub(crate) mod manifest;
mod sweep;

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    self, GetResult, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt,
};
use futures::future::join;
use futures::{StreamExt, TryStreamExt, stream};

pub(super) use commit::{Commit, Outcome};
use manifest::{Manifest, StoredFile, data_version, manifest_name, manifest_version};

const MANIFESTS: &str = "manifests";
const DATA: &str = "data";
/// How many files are read, or written, at a time.
const CONCURRENCY: usize = 4;
/// This many of the last manifests are never removed. So if a writer finds fewer after its own, its
/// number was free because nobody had used it, and not because a sweep had freed it.
const KEPT_MANIFESTS: u64 = 16;

#[derive(Debug)]
pub(crate) struct Storage {
    /// The location as a URL that ends in a slash.
    pub url: String,
    store: Arc<dyn ObjectStore>,
    root: Path,
    /// The location as a folder, once the store has shown that it is one.
    folder: OnceLock<PathBuf>,
}

impl Storage {
    pub fn new(runtime: &RuntimeEnv, location: &str) -> Result<Self> {
        let url = ListingTableUrl::parse(location)?;
        if url.get_glob().is_some() || location.is_empty() {
            return plan_err!("an index needs a folder as its location, but got '{location}'");
        }
        let slash = if url.as_str().ends_with('/') { "" } else { "/" };
        Ok(Self {
            url: format!("{}{slash}", url.as_str()),
            store: runtime.object_store(&url)?,
            root: url.prefix().clone(),
            folder: OnceLock::new(),
        })
    }

    /// Refuses a location that holds anything but what a build left behind when it was killed.
    pub async fn check_is_vacant(&self) -> Result<()> {
        if !self.versions_after(0).await?.is_empty() {
            return Err(self.occupied());
        }
        let mut files = self.store.list(Some(&self.root));
        while let Some(file) = files.try_next().await.map_err(self.failure("list"))? {
            let name = file.location.filename().unwrap_or_default();
            if data_version(name) != Some(1) || file.location != self.path(DATA, name) {
                return exec_err!(
                    "cannot build an index in {}, which holds other files, such as {}: choose an empty location",
                    self.url,
                    file.location
                );
            }
        }
        Ok(())
    }

    pub fn occupied(&self) -> DataFusionError {
        exec_datafusion_err!(
            "there is already an index in {}: open it without OPTIONS, replace its rows with INSERT OVERWRITE, or remove its files",
            self.url
        )
    }

    /// Whether `manifest` may no longer be the last. An index that was built again has the same versions, but
    /// another file for its schema. Every statement asks, so a folder is asked directly.
    pub async fn has_moved_on(&self, manifest: &Manifest) -> Result<bool> {
        let (version, schema) = (manifest.version, &manifest.schema);
        match self.folder.get() {
            Some(folder) => {
                let exists = |version| folder.join(MANIFESTS).join(manifest_name(version)).exists();
                let is_replaced = || !folder.join(DATA).join(&schema.name).exists();
                Ok(exists(version + 1) || !exists(version) || is_replaced())
            }
            None => {
                let (later, schema) = join(self.versions_after(version), self.stamp(schema)).await;
                Ok(!later?.is_empty() || schema.is_err())
            }
        }
    }

    /// The last manifest, which is known to have at least this version.
    pub async fn latest(&self, at_least: u64) -> Result<Manifest> {
        match self.versions_after(at_least.saturating_sub(1)).await?.pop() {
            Some((version, _)) => self.manifest(version).await,
            None if at_least == 0 => exec_err!(
                "there is no index in {}: to build one, give OPTIONS ('from' 'a table or a query', 'vector' 'a column')",
                self.url
            ),
            None => exec_err!("the index in {} has been removed or replaced", self.url),
        }
    }

    pub async fn manifest(&self, version: u64) -> Result<Manifest> {
        let name = manifest_name(version);
        let read = async {
            let file = self.store.get(&self.path(MANIFESTS, &name)).await?;
            self.note_folder(&file);
            file.bytes().await
        };
        let bytes = read.await.map_err(self.unreadable(MANIFESTS, &name))?;
        Manifest::decode(&bytes, version).map_err(|fault| self.fault(MANIFESTS, &name, fault))
    }

    /// The error for a manifest whose content makes no sense.
    pub fn damaged_manifest(&self, version: u64, cause: impl Display) -> DataFusionError {
        let fault = format_args!("is damaged: {cause}");
        self.fault(MANIFESTS, &manifest_name(version), fault)
    }

    pub fn damaged(&self, file: &StoredFile, cause: impl Display) -> DataFusionError {
        self.fault(DATA, &file.name, format_args!("is damaged: {cause}"))
    }

    /// The size, time and tag of a file, which change if it does.
    pub async fn stamp(&self, file: &StoredFile) -> Result<ObjectMeta> {
        let meta = self.store.head(&self.path(DATA, &file.name)).await;
        meta.map_err(self.unreadable(DATA, &file.name))
    }

    pub async fn read(&self, file: &StoredFile) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        let unreadable = || self.unreadable(DATA, &file.name);
        let found = self.store.get(&self.path(DATA, &file.name)).await;
        let found = found.map_err(unreadable())?;
        if found.meta.size != file.bytes {
            let sizes = format!("it has {} bytes instead of {}", found.meta.size, file.bytes);
            return Err(self.damaged(file, sizes));
        }
        let (bytes, crc32) = (found.bytes().await.map_err(unreadable())?, file.crc32);
        let decode = move || match crc32fast::hash(&bytes) == crc32 {
            true => ipc::decode(bytes.into()).map_err(|error| error.to_string()),
            false => Err("its checksum does not match".to_owned()),
        };
        // Arrow panics on some malformed files, which only one with a forged checksum gets to be.
        let decoded = SpawnedTask::spawn_blocking(decode).join().await;
        let decoded = decoded.unwrap_or_else(|error| Err(error.to_string()));
        decoded.map_err(|cause| self.damaged(file, cause))
    }

    /// The batches of files that must all have this schema.
    pub async fn read_all(
        &self,
        files: &[StoredFile],
        schema: &SchemaRef,
    ) -> Result<Vec<RecordBatch>> {
        let reads = Vec::from_iter(files.iter().map(|file| self.read_as(file, schema)));
        stream::iter(reads)
            .buffered(CONCURRENCY)
            .boxed()
            .try_concat()
            .await
    }

    async fn read_as(&self, file: &StoredFile, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
        match self.read(file).await? {
            (found, batches) if found.fields() == schema.fields() => Ok(batches),
            _ => Err(self.damaged(file, "it has the wrong columns")),
        }
    }

    /// The manifests after `version`, in order.
    async fn versions_after(&self, version: u64) -> Result<Vec<(u64, ObjectMeta)>> {
        let folder = self.root.clone().join(MANIFESTS);
        let offset = self.path(MANIFESTS, &manifest_name(version));
        let files = self.store.list_with_offset(Some(&folder), &offset);
        let files: Vec<_> = files.try_collect().await.map_err(self.failure("list"))?;
        let numbered = |file: ObjectMeta| {
            let name = file.location.filename()?;
            let version = manifest_version(name)?;
            (file.location == self.path(MANIFESTS, name)).then_some((version, file))
        };
        let mut versions: Vec<_> = files.into_iter().filter_map(numbered).collect();
        versions.sort_unstable_by_key(|(version, _)| *version);
        Ok(versions)
    }

    fn path(&self, folder: &str, name: &str) -> Path {
        self.root.clone().join(folder).join(name)
    }

    fn note_folder(&self, file: &GetResult) {
        if let GetResultPayload::File(_, path) = &file.payload
            && let Some(folder) = path.ancestors().nth(2)
        {
            self.folder.get_or_init(|| folder.to_owned());
        }
    }

    fn fault(&self, folder: &str, name: &str, fault: impl Display) -> DataFusionError {
        exec_datafusion_err!("the index file {}{folder}/{name} {fault}", self.url)
    }

    fn unreadable(
        &self,
        folder: &str,
        name: &str,
    ) -> impl Fn(object_store::Error) -> DataFusionError {
        move |error| self.fault(folder, name, format_args!("cannot be read: {error}"))
    }

    fn failure<E: Display>(&self, verb: &str) -> impl Fn(E) -> DataFusionError {
        move |error| exec_datafusion_err!("cannot {verb} the index in {}: {error}", self.url)
    }
}

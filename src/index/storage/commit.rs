//! Writes one version of an index, so that a crash at any point leaves all of it or none.

use std::fs::File;
use std::path::PathBuf;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::object_store::path::Path;
use datafusion::object_store::{GetOptions, GetResultPayload, ObjectStoreExt, PutMode};
use futures::{StreamExt, TryStreamExt, stream};

use super::manifest::{Manifest, StoredFile, data_name, manifest_name};
use super::{CONCURRENCY, DATA, KEPT_MANIFESTS, MANIFESTS, Storage, ipc};
use crate::execution::blocking;

/// How an attempt to commit ended.
pub(crate) enum Outcome {
    Committed,
    /// Another writer took the version.
    Beaten,
    /// The manifest was not created.
    Failed(DataFusionError),
    /// The manifest may exist, so its files must stay.
    Unknown(DataFusionError),
}

/// The files of a version that does not exist yet.
pub(crate) struct Commit<'a> {
    pub storage: &'a Storage,
    version: u64,
    written: parking_lot::Mutex<Vec<Path>>,
}

impl<'a> Commit<'a> {
    pub fn new(storage: &'a Storage, version: u64) -> Self {
        Self {
            storage,
            version,
            written: Default::default(),
        }
    }

    /// Stores the batches in one file or more.
    pub async fn write(
        &self,
        schema: SchemaRef,
        batches: Vec<RecordBatch>,
    ) -> Result<Vec<StoredFile>> {
        let encode = |rest: Option<std::vec::IntoIter<RecordBatch>>| {
            let schema = schema.clone();
            blocking(move || {
                let Some(mut batches) = rest else {
                    return Ok(None);
                };
                let bytes = ipc::encode(&schema, &mut batches)?;
                Ok(Some((
                    (crc32fast::hash(&bytes), bytes),
                    (batches.len() > 0).then_some(batches),
                )))
            })
        };
        let put = |(crc32, bytes): (u32, Vec<u8>)| async move {
            Ok(StoredFile {
                bytes: bytes.len() as u64,
                crc32,
                name: self.put("arrows", bytes).await?,
            })
        };
        let files = stream::try_unfold(Some(batches.into_iter()), encode).map_ok(put);
        files.try_buffered(CONCURRENCY).boxed().try_collect().await
    }

    pub async fn finish(&self, manifest: &Manifest) -> Outcome {
        let storage = self.storage;
        let unknown = |cause: DataFusionError| {
            Outcome::Unknown(
                cause.context("the change may have been made: look before you repeat it"),
            )
        };
        if let Err(error) = self.create(manifest).await {
            // A store may report a failure, or a clash with ourselves, after a write that succeeded.
            match storage.manifest(self.version).await {
                Ok(found) if found == *manifest => {}
                Ok(_) => return Outcome::Beaten,
                Err(_) => {
                    let name = manifest_name(self.version);
                    let is_absent = |folder: &PathBuf| !folder.join(MANIFESTS).join(name).exists();
                    return match storage.folder.get().is_some_and(is_absent) {
                        true => Outcome::Failed(error),
                        false => unknown(error),
                    };
                }
            }
        }
        match self.confirm().await {
            Ok(()) => Outcome::Committed,
            Err(error) => unknown(error),
        }
    }

    /// Removes the files of a commit that did not happen. A later sweep takes any that are left.
    pub async fn abandon(self) {
        self.storage.remove(self.written.into_inner()).await.ok();
    }

    async fn create(&self, manifest: &Manifest) -> Result<()> {
        let Storage { store, .. } = self.storage;
        let path = self.storage.path(MANIFESTS, &manifest_name(self.version));
        let bytes = manifest.encode().map_err(self.storage.failure("write"))?;
        let created = match self.storage.folder.get() {
            // The local store syncs nothing, and a manifest must be on disk before it has its name.
            Some(folder) => {
                let staged = self.storage.path(DATA, &self.put("json", bytes).await?);
                self.sync(folder.join(DATA)).await?;
                let linked = store.copy_if_not_exists(&staged, &path).await;
                store.delete(&staged).await.ok();
                linked
            }
            None => {
                let put = store.put_opts(&path, bytes.into(), PutMode::Create.into());
                put.await.map(drop)
            }
        };
        created.map_err(self.storage.failure("write"))
    }

    async fn confirm(&self) -> Result<()> {
        if let Some(folder) = self.storage.folder.get() {
            self.sync(folder.join(MANIFESTS)).await?;
            if self.version == 1 {
                self.sync(folder.clone()).await?;
                // Those that we may not open are not ones that we made.
                for parent in folder.ancestors().skip(1) {
                    self.sync(parent.to_owned()).await.ok();
                }
            }
        }
        let overtaken = self
            .storage
            .versions_after(self.version + KEPT_MANIFESTS - 1);
        match overtaken.await?.is_empty() {
            true => Ok(()),
            false => Err(self.storage.failure("change")(
                "other writers have overtaken this one",
            )),
        }
    }

    /// Writes a data file durably, and returns its name.
    async fn put(&self, extension: &str, bytes: Vec<u8>) -> Result<String> {
        let (storage, name) = (self.storage, data_name(self.version, extension));
        let path = storage.path(DATA, &name);
        self.written.lock().push(path.clone());
        let put = async {
            storage.store.put(&path, bytes.into()).await?;
            let head = GetOptions::new().with_head(true);
            storage.store.get_opts(&path, head).await
        };
        let file = put.await.map_err(storage.failure("write"))?;
        storage.note_folder(&file);
        if let GetResultPayload::File(_, path) = file.payload {
            self.sync(path).await?;
        }
        Ok(name)
    }

    async fn sync(&self, path: PathBuf) -> Result<()> {
        let sync = move || {
            // Only Unix can sync a folder, and only there does a handle for reading suffice.
            if cfg!(unix) || path.is_file() {
                File::options()
                    .read(true)
                    .write(!cfg!(unix))
                    .open(path)?
                    .sync_all()?;
            }
            Ok(())
        };
        blocking(sync).await.map_err(self.storage.failure("sync"))
    }
}

//! An open index: its current snapshot, and the commits that replace it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::device::Job;
use parking_lot::{Mutex, RwLock};

use super::change::{Change, Kind, conflict};
use super::definition::Definition;
use super::snapshot::{Member, Snapshot};
use super::storage::manifest::Manifest;
use super::storage::{Commit, Outcome, Storage};
use crate::execution::run_blocking;

/// How often a change is applied again when another process has committed first.
const ATTEMPTS: usize = 16;

#[derive(Debug)]
pub(crate) struct Index {
    pub definition: Arc<Definition>,
    current: RwLock<Arc<Snapshot>>,
    /// How long a statement may go without looking for other processes' changes.
    pub(super) refresh_interval: Duration,
    refreshed: Mutex<Instant>,
    /// Writers take turns. It holds when they last swept.
    turn: tokio::sync::Mutex<Option<Instant>>,
}

impl Index {
    /// Builds the first version.
    pub(super) async fn create(
        job: &Job,
        definition: Definition,
        change: Change,
        refresh_interval: Duration,
    ) -> Result<Self> {
        let nothing = Snapshot::new(Arc::new(definition), 0, None, Vec::new());
        let index = Self::new(nothing, refresh_interval);
        index.commit(job, change).await?;
        Ok(index)
    }

    /// Reads the last manifest and the schema, but no rows.
    pub(super) async fn open(storage: Storage, refresh_interval: Duration) -> Result<Self> {
        let manifest = storage.latest(0).await?;
        let (schema, _) = storage.read(&manifest.schema).await?;
        let definition = Definition::new(storage.url.clone(), manifest.properties.clone(), schema)
            .map_err(|cause| storage.damaged_manifest(manifest.version, cause.message()))?;
        let definition = Arc::new(definition.stored_in(Some(storage)));
        Ok(Self::new(
            Snapshot::unread(definition, manifest),
            refresh_interval,
        ))
    }

    pub(super) fn new(snapshot: Snapshot, refresh_interval: Duration) -> Self {
        Self {
            definition: Arc::clone(&snapshot.definition),
            current: RwLock::new(Arc::new(snapshot)),
            refresh_interval,
            refreshed: Mutex::new(Instant::now()),
            turn: Default::default(),
        }
    }

    /// The last snapshot that this session has seen.
    pub fn current(&self) -> Arc<Snapshot> {
        Arc::clone(&self.current.read())
    }

    /// The snapshot for a new statement.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        if self.refreshed.lock().elapsed() < self.refresh_interval {
            return Ok(self.current());
        }
        self.refresh().await
    }

    /// The last snapshot that any process has committed.
    pub async fn refresh(&self) -> Result<Arc<Snapshot>> {
        let (current, started) = (self.current(), Instant::now());
        let snapshot = match self
            .definition
            .storage
            .as_ref()
            .zip(current.manifest.as_ref())
        {
            Some((storage, manifest)) if storage.has_moved_on(manifest).await? => {
                self.catch_up(storage).await?
            }
            _ => current,
        };
        *self.refreshed.lock() = started;
        Ok(snapshot)
    }

    async fn catch_up(&self, storage: &Storage) -> Result<Arc<Snapshot>> {
        let current = self.current();
        let manifest = storage.latest(current.version).await?;
        if manifest.properties != self.definition.properties {
            return exec_err!(
                "the index in {} has been replaced by another: open it again",
                storage.url
            );
        }
        if current.manifest.as_ref() == Some(&manifest) {
            return Ok(current);
        }
        let snapshot = Snapshot::unread(Arc::clone(&self.definition), manifest);
        if let Some(earlier) = current.loaded() {
            snapshot.contents_after(Some(earlier)).await?;
        }
        Ok(self.advance(snapshot))
    }

    fn advance(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let mut current = self.current.write();
        if snapshot.version >= current.version {
            *current = Arc::new(snapshot);
        }
        Arc::clone(&current)
    }

    /// Makes all of a change or none, and returns the number of rows that it affected.
    pub(super) async fn commit(&self, job: &Job, change: Change) -> Result<usize> {
        let (change, mut swept) = (Arc::new(change), self.turn.lock().await);
        for _ in 0..ATTEMPTS {
            let before = match &self.definition.storage {
                Some(storage) if self.current().version > 0 => self.catch_up(storage).await?,
                _ => self.current(),
            };
            let (contents, version) = (Arc::clone(before.contents().await?), before.version);
            let (definition, own) = (Arc::clone(&self.definition), Arc::clone(&change));
            let apply = move |job: &Job| own.apply(job, &definition, version, &contents.members);
            let (mut members, rows) = run_blocking(job, apply).await?;
            if rows == 0 && !matches!(change.kind, Kind::Overwrite(_)) {
                return Ok(0);
            }
            let mut manifest = None;
            if let Some(storage) = &self.definition.storage {
                manifest = self.store(storage, &before, &mut members).await?;
                match manifest {
                    None if version == 0 => return Err(storage.occupied()),
                    None => continue,
                    Some(_) => {}
                }
            }
            self.advance(Snapshot::new(
                Arc::clone(&self.definition),
                version + 1,
                manifest,
                members,
            ));
            if swept.is_none_or(|swept| swept.elapsed() >= self.definition.grace() / 4) {
                *swept = Some(Instant::now());
                self.sweep().await;
            }
            return Ok(rows);
        }
        conflict(&self.definition)
    }

    /// Removes superseded files, if the store allows. What is left waits for the next sweep.
    pub(super) async fn sweep(&self) {
        if let Some(storage) = &self.definition.storage {
            storage.sweep(self.definition.grace()).await.ok();
        }
    }

    /// Commits the members as the version after `before`. Gives `None` if another writer came first.
    async fn store(
        &self,
        storage: &Storage,
        before: &Snapshot,
        members: &mut [Member],
    ) -> Result<Option<Manifest>> {
        let commit = Commit::new(storage, before.version + 1);
        let error = match self.write(&commit, before, members).await {
            Ok(manifest) => match commit.finish(&manifest).await {
                Outcome::Committed => return Ok(Some(manifest)),
                Outcome::Unknown(error) => return Err(error),
                Outcome::Failed(error) => Some(error),
                Outcome::Beaten => None,
            },
            Err(error) => Some(error),
        };
        commit.abandon().await;
        match error {
            // The writer that came first may have swept our files away.
            Some(error)
                if !storage
                    .latest(before.version)
                    .await
                    .is_ok_and(|last| last.version > before.version) =>
            {
                Err(error)
            }
            _ => Ok(None),
        }
    }

    async fn write(
        &self,
        commit: &Commit<'_>,
        before: &Snapshot,
        members: &mut [Member],
    ) -> Result<Manifest> {
        let schema = match &before.manifest {
            Some(manifest) => Some(manifest.schema.clone()),
            None => commit
                .write(Arc::clone(&self.definition.schema), Vec::new())
                .await?
                .pop(),
        };
        let mut segments = Vec::new();
        for member in members {
            let stored = member.write(&self.definition, commit).await?;
            segments.push(member.stored.insert(stored).clone());
        }
        Ok(Manifest {
            version: before.version + 1,
            properties: self.definition.properties.clone(),
            schema: schema.ok_or_else(|| internal_datafusion_err!("the schema has no file"))?,
            segments,
        })
    }
}

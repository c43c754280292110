//! Removes the files that no reader should still want.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, SystemTime};

use datafusion::error::Result;
use datafusion::object_store::path::Path;
use datafusion::object_store::{self, ObjectMeta};
use futures::{StreamExt, TryStreamExt, stream};

use super::manifest::data_version;
use super::{DATA, KEPT_MANIFESTS, Storage};

impl Storage {
    /// The horizon is the version that was current a grace period ago. A later manifest lists only
    /// files that the horizon's does, or that are named for a later version, and so may a writer that is
    /// still at work. All other files are dead, whatever their age.
    pub async fn sweep(&self, grace: Duration) -> Result<()> {
        let versions = self.versions_after(0).await?;
        let is_old = |manifest: &ObjectMeta| {
            let age = SystemTime::from(manifest.last_modified).elapsed();
            age.unwrap_or_default() >= grace
        };
        let old = versions.iter().take_while(|(_, manifest)| is_old(manifest));
        let Some((&(horizon, _), &(last, _))) = old.last().zip(versions.last()) else {
            return Ok(());
        };
        let manifest = self.manifest(horizon).await?;
        let listed: HashSet<_> = manifest.files().map(|file| file.name.as_str()).collect();
        let is_past = |name: &str| data_version(name).is_some_and(|version| version <= horizon);

        let files = self.store.list(Some(&self.root.clone().join(DATA)));
        let files: Vec<_> = files.try_collect().await?;
        let is_dead = |path: &Path| {
            path.filename()
                .is_some_and(|name| is_past(name) && !listed.contains(name))
        };
        let dead = files.into_iter().map(|file| file.location).filter(is_dead);
        let is_spent = |version: u64| version < horizon && last - version >= KEPT_MANIFESTS;
        let spent = versions
            .into_iter()
            .filter(|(version, _)| is_spent(*version));
        self.remove(dead.chain(spent.map(|(_, file)| file.location)).collect())
            .await?;

        // The local store writes to `name#1` first, and hides what a killed process leaves of that.
        if let Some(folder) = self.folder.get() {
            for entry in fs::read_dir(folder.join(DATA))? {
                let name = entry?.file_name();
                let staged = name.to_str().and_then(|name| name.split_once('#'));
                if staged.is_some_and(|(name, _)| is_past(name)) {
                    fs::remove_file(folder.join(DATA).join(name))?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn remove(&self, paths: Vec<Path>) -> Result<()> {
        let mut removals = self
            .store
            .delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(removal) = removals.next().await {
            match removal {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

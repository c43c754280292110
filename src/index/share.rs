//! The segments of an index that fall to one task, which its worker keeps between queries.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use datafusion::error::Result;
use datafusion_cuda_kernels::graph::Share;
use parking_lot::Mutex;

use super::snapshot::{Contents, Snapshot};

/// No worker hears that an index was dropped, so it lets go of one that nobody has read for this long.
const IDLE: Duration = Duration::from_secs(30 * 60);

/// An index's location, and a share of it.
type Key = (String, Share);

static KEPT: LazyLock<Mutex<HashMap<Key, Kept>>> = LazyLock::new(Mutex::default);

struct Kept {
    snapshot: Arc<Snapshot>,
    used: Instant,
}

impl Snapshot {
    /// The rows of a share's segments. Segments are dealt out in turn, so appending moves none, and
    /// from a start that differs by index, so small indexes do not all fall to one worker.
    pub async fn contents_of(&self, share: Share) -> Result<Arc<Contents>> {
        let Some(mut manifest) = self.manifest.clone().filter(|_| share != Share::WHOLE) else {
            return self.contents().await.cloned();
        };
        let mut turns = crc32fast::hash(manifest.properties.id.as_bytes()) as usize..;
        (manifest.segments).retain(|_| {
            turns
                .next()
                .is_some_and(|turn| turn % share.count == share.index)
        });

        let key = (self.definition.location.clone(), share);
        let earlier = KEPT.lock().get(&key).map(|kept| Arc::clone(&kept.snapshot));
        let snapshot = match &earlier {
            Some(earlier) if earlier.manifest.as_ref() == Some(&manifest) => Arc::clone(earlier),
            _ => Arc::new(Self::unread(Arc::clone(&self.definition), manifest)),
        };
        let known = earlier.as_ref().and_then(|earlier| earlier.loaded());
        let contents = Arc::clone(snapshot.contents_after(known.map(Arc::as_ref)).await?);
        let used = Instant::now();
        if KEPT
            .lock()
            .insert(key.clone(), Kept { snapshot, used })
            .is_none()
        {
            tokio::spawn(release_when_idle(key));
        }
        Ok(contents)
    }
}

async fn release_when_idle(key: Key) {
    loop {
        tokio::time::sleep(IDLE / 4).await;
        let mut kept = KEPT.lock();
        if kept
            .get(&key)
            .is_none_or(|kept| kept.used.elapsed() >= IDLE)
        {
            kept.remove(&key);
            return;
        }
    }
}

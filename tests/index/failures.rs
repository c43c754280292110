//! Whatever stops a change, the index has all of it or none, and has every change that was acknowledged.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::memory::InMemory;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    self, CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream, StreamExt};
use rand::prelude::*;

use super::{create, files, ids, line, numbers};
use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.test(
        "index::a_store_fails_at_each_request",
        a_store_fails_at_each_request,
    );
    suite.test("index::the_shell_is_killed", the_shell_is_killed);
    suite.test("index::two_writers_lose_nothing", two_writers_lose_nothing);
    #[cfg(unix)]
    suite.test(
        "index::a_full_disk_loses_nothing",
        a_full_disk_loses_nothing,
    );
}

/// A build and each kind of change, with the ids after each.
fn history(location: &str) -> Vec<(String, Vec<i64>)> {
    let build = create(
        location,
        &format!("'from' '{}', 'grace_seconds' '0'", line(0, 400)),
    );
    let update = "UPDATE ix SET id = id + 1000, v = [id + 1000, 0] WHERE id >= 405";
    vec![
        (build, (0..400).collect()),
        (
            format!("INSERT INTO ix {}", line(400, 410)),
            (0..410).collect(),
        ),
        ("DELETE FROM ix WHERE id < 10".into(), (10..410).collect()),
        (update.into(), (10..405).chain(1405..1410).collect()),
        (
            "INSERT OVERWRITE ix SELECT * FROM ix WHERE id < 300".into(),
            (10..300).collect(),
        ),
        (
            format!("INSERT INTO ix {}", line(300, 500)),
            (10..500).collect(),
        ),
    ]
}

/// Opens the index after a failure in the statement `failed` of its history, and completes the history.
async fn recover(context: &SessionContext, location: &str, failed: usize) -> Result {
    let history = history(location);
    let done = match query(context, &create(location, "")).await {
        Ok(_) => {
            let found = ids(context).await?;
            1 + history
                .iter()
                .position(|(_, ids)| *ids == found)
                .expect("a change was made in part")
        }
        Err(error) => {
            assert!(
                error.message().unwrap().contains("there is no index"),
                "{error:?}"
            );
            0
        }
    };
    assert!(
        done >= failed,
        "{failed} changes were acknowledged, and {done} are there"
    );
    for (sql, _) in &history[done..] {
        query(context, sql).await?;
    }
    assert_eq!(ids(context).await?, history[history.len() - 1].1);
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// One request fails.
    Refused,
    /// One request is carried out, and its reply is lost.
    Unanswered,
    /// Every request from one on fails, as if the process had died.
    Gone,
}

#[derive(Debug)]
struct Faulty {
    store: Arc<dyn ObjectStore>,
    fault: Fault,
    at: usize,
    requests: AtomicUsize,
}

impl Faulty {
    fn next(&self) -> object_store::Result<()> {
        match self.requests.fetch_add(1, Relaxed) {
            n if n == self.at || (n > self.at && self.fault == Fault::Gone) => {
                Err(object_store::Error::Generic {
                    store: "Faulty",
                    source: "no space left".into(),
                })
            }
            _ => Ok(()),
        }
    }

    async fn ask<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> object_store::Result<T> {
        match self.next() {
            Err(error) if self.fault == Fault::Unanswered => request.await.and(Err(error)),
            Err(error) => Err(error),
            Ok(()) => request.await,
        }
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Faulty")
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.ask(self.store.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.ask(self.store.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        self.ask(self.store.get_opts(path, options)).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        match self.next() {
            Ok(()) => self.store.delete_stream(paths),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        match self.next() {
            Ok(()) => self.store.list(prefix),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.ask(self.store.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.ask(self.store.copy_opts(from, to, options)).await
    }
}

const BUCKET: &str = "test://bucket";

fn session_on(store: Arc<dyn ObjectStore>) -> Result<SessionContext> {
    let context = Device::CPU.context();
    context.register_object_store(ObjectStoreUrl::parse(BUCKET)?.as_ref(), store);
    Ok(context)
}

/// Each request in turn meets one of the faults, on a store of objects and on one of files.
async fn a_store_fails_at_each_request() -> Result {
    let location = format!("{BUCKET}/ix");
    for (is_local, fault) in [
        (false, Fault::Refused),
        (false, Fault::Unanswered),
        (true, Fault::Unanswered),
        (true, Fault::Gone),
    ] {
        for at in 0.. {
            let folder = tempfile::tempdir()?;
            let store: Arc<dyn ObjectStore> = match is_local {
                true => Arc::new(LocalFileSystem::new_with_prefix(&folder)?),
                false => Arc::new(InMemory::new()),
            };
            let faulty = Arc::new(Faulty {
                store: Arc::clone(&store),
                fault,
                at,
                requests: AtomicUsize::new(0),
            });
            let (context, mut acknowledged) = (session_on(faulty.clone())?, 0);
            for (sql, _) in history(&location) {
                match query(&context, &sql).await {
                    Ok(_) => acknowledged += 1,
                    Err(error) => {
                        assert!(
                            error.message().unwrap().contains("no space left"),
                            "{error:?}"
                        );
                        break;
                    }
                }
                if faulty.requests.load(Relaxed) > at {
                    break;
                }
            }
            if faulty.requests.load(Relaxed) <= at {
                assert!(at > 30);
                break;
            }
            drop(context);
            recover(&session_on(store)?, &location, acknowledged).await?;
        }
    }
    Ok(())
}

async fn the_shell_is_killed() -> Result {
    let mut rng = StdRng::seed_from_u64(3);
    for attempt in 0..48 {
        let folder = tempfile::tempdir()?;
        let location = folder.path().display().to_string();
        let history = history(&location);
        let script: String = history
            .iter()
            .map(|(sql, _)| format!("SELECT 'next'; {sql};"))
            .collect();
        let mut shell = Device::CPU.shell();
        let mut shell = shell
            .args(["-q", "--format", "csv", "-c", &script])
            .stdout(Stdio::piped())
            .spawn()?;
        let mut starts = BufReader::new(shell.stdout.take().unwrap())
            .lines()
            .map_while(|line| line.ok())
            .filter(|line| line == "next");
        let interrupted = attempt % history.len();
        starts.nth(interrupted);
        std::thread::sleep(Duration::from_micros(
            rng.random_range(0..1 << (11 + attempt / 12)),
        ));
        shell.kill()?;
        shell.wait()?;
        let context = Device::CPU.context();
        recover(&context, &location, interrupted + starts.count()).await?;

        // What the killed process left behind goes with the next change.
        query(&context, "INSERT OVERWRITE ix SELECT * FROM ix").await?;
        let on_disk: u64 = files(&folder.path().join("data"))
            .iter()
            .map(|file| file.metadata().unwrap().len())
            .sum();
        assert_eq!(
            numbers(&context, "SELECT stored_bytes FROM vector_indexes()").await?,
            [on_disk as i64]
        );
    }
    Ok(())
}

async fn two_writers_lose_nothing() -> Result {
    let folder = tempfile::tempdir()?;
    let build = create(
        &folder,
        &format!("'from' '{}', 'grace_seconds' '0'", line(0, 100)),
    );
    let sessions = [Device::CPU.context(), Device::CPU.context()];
    let built = futures::join!(query(&sessions[0], &build), query(&sessions[1], &build));
    assert!(built.0.is_ok() != built.1.is_ok());
    for session in &sessions {
        query(session, &create(&folder, "")).await?;
    }
    let write = |(writer, session): (i64, SessionContext)| {
        tokio::spawn(async move {
            let (mut added, mut removed) = (Vec::new(), Vec::new());
            for id in (writer..80).step_by(2) {
                if query(
                    &session,
                    &format!("INSERT INTO ix {}", line(100 + id, 101 + id)),
                )
                .await
                .is_ok()
                {
                    added.push(100 + id);
                }
                if query(&session, &format!("DELETE FROM ix WHERE id = {id}"))
                    .await
                    .is_ok()
                {
                    removed.push(id);
                }
                if id % 10 < 2 {
                    query(&session, "INSERT OVERWRITE ix SELECT * FROM ix")
                        .await
                        .ok();
                }
            }
            (added, removed)
        })
    };
    let mut expected = Vec::from_iter(0..100);
    for writer in Vec::from_iter((0..).zip(sessions.clone()).map(write)) {
        let (added, removed) = writer.await?;
        assert!(added.len() > 20, "only {} inserts succeeded", added.len());
        expected.retain(|id| !removed.contains(id));
        expected.extend(added);
    }
    expected.sort_unstable();
    assert_eq!(ids(&sessions[0]).await?, expected);
    Ok(())
}

/// A limit on the size of files fails a write part-way, as a full disk does.
#[cfg(unix)]
async fn a_full_disk_loses_nothing() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    query(
        &context,
        &create(&folder, &format!("'from' '{}'", line(0, 100))),
    )
    .await?;
    let before = files(folder.path());
    let sql = format!(
        "{}; INSERT OVERWRITE ix {}",
        create(&folder, ""),
        line(0, 50_000)
    );
    let output = Command::new("sh")
        .args(["-c", r#"trap '' XFSZ; ulimit -f 64; exec "$0" -c "$1""#])
        .args([Device::CPU.shell().get_program(), sql.as_ref()])
        .env("DATAFUSION_CUDA_DEVICE", "cpu")
        .output()?;
    assert!(String::from_utf8(output.stderr)?.contains("cannot write the index in"));
    assert_eq!(files(folder.path()), before);
    assert_eq!(ids(&context).await?, Vec::from_iter(0..100));
    Ok(())
}

//! Runs several searches at once, so that the host's share of one overlaps the device's share of another.

use std::sync::mpsc;
use std::thread;

use crate::device::Job;
use crate::{Error, Result};

/// More gain nothing on an H100. They are no threads of the pool, as a search blocks on work that it
/// gives the pool.
const WORKERS: usize = 4;
/// Work on fewer rows is not worth the threads.
const LEAST_ROWS: usize = 10_000;

/// Calls `work` for each of `tasks`, which together hold `rows` rows, and gives `sink` what they send,
/// in the order of the tasks however the threads run.
pub(super) fn in_order<T: Send>(
    job: &Job,
    (tasks, rows): (usize, usize),
    work: impl Fn(usize, &mut dyn FnMut(T) -> Result<()>) -> Result<()> + Sync,
    sink: &mut dyn FnMut(T) -> Result<()>,
) -> Result<()> {
    // Under a limit, each search plans for all the memory that is free.
    if tasks == 1 || rows < LEAST_ROWS || job.budget().limit().is_some() {
        return (0..tasks).try_for_each(|task| work(task, sink));
    }
    thread::scope(|scope| {
        let (work, mut receivers) = (&work, Vec::new());
        for worker in 0..WORKERS {
            // `None` ends a task.
            let (sender, receiver) = mpsc::sync_channel(2);
            let run = move || {
                (worker..tasks).step_by(WORKERS).all(|task| {
                    let mut send = |item| sender.send(Ok(Some(item))).map_err(|_| Error::Cancelled);
                    let outcome = work(task, &mut send);
                    sender.send(outcome.map(|()| None)).is_ok()
                })
            };
            let spawned = thread::Builder::new()
                .name("cuda-search".into())
                .spawn_scoped(scope, run);
            spawned.map_err(|error| Error::Driver(format!("no thread for a search: {error}")))?;
            receivers.push(receiver);
        }
        for receiver in receivers.iter().cycle().take(tasks) {
            while let Some(item) = receiver.recv().map_err(|_| Error::Cancelled)?? {
                sink(item)?;
            }
        }
        Ok(())
    })
}

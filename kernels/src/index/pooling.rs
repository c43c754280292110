//! Answers the small searches of many threads together.
//!
//! A small search on the GPU is a dozen calls into the driver, which takes them one at a time, and the
//! device barely notices its size. So only a few run at once. Those that arrive meanwhile wait, and the next
//! to run takes along all that ask alike. A lone search never waits, and no answer depends on its company.

use std::sync::mpsc::{self, SyncSender};

use parking_lot::Mutex;

use super::{Found, Report};
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Rows, Search};
use crate::vectors::{Element, Matrix};

/// With two, one search's calls overlap the other's kernels.
const MOST_RUNNING: usize = 2;
/// Larger searches gain nothing, and run at once.
const MOST_QUERIES: usize = 8;
const MOST_MATCHES: usize = 1024;
/// The searches that one takes along.
const MOST_TAKEN: usize = 64;

#[derive(Default)]
pub(super) struct Pool(Mutex<State>);

#[derive(Default)]
struct State {
    running: usize,
    waiting: Vec<Waiting>,
}

/// What searches must share to go together: their options, their depth, and the type of their queries.
type Kind = (Search, Option<usize>, Element);

struct Waiting {
    kind: Kind,
    queries: Matrix,
    reply: SyncSender<Reply>,
}

enum Reply {
    Answer(Found),
    /// The waiting search is now running.
    Turn,
}

/// Passes a running search's place on when it is dropped.
struct Turn<'a>(&'a Pool);

impl Pool {
    /// What `run` gives for `queries`, which should have `dim` values. It may be called for more queries than
    /// these, or not at all.
    pub fn search(
        &self,
        job: &Job,
        (search, depth): (Search, Option<usize>),
        (queries, dim): (&Rows<'_>, usize),
        run: impl Fn(&Rows<'_>) -> Result<Found>,
    ) -> Result<Found> {
        let (count, kind) = (queries.len(), (search, depth, queries.element()));
        // A thread of rayon's pool must not wait for a search that may need the pool.
        let may_wait = count <= MOST_QUERIES
            && count * search.k <= MOST_MATCHES
            && rayon::current_thread_index().is_none()
            && (0..count).all(|query| queries.row(query).len() == dim);
        if !may_wait {
            return run(queries);
        }
        let copy = || {
            let mut matrix = Matrix::with_capacity(queries.element(), dim, count);
            (0..count).for_each(|query| matrix.push(queries.row(query)));
            matrix
        };
        let mut state = self.0.lock();
        if state.running < MOST_RUNNING {
            state.running += 1;
        } else {
            let (reply, replies) = mpsc::sync_channel(1);
            state.waiting.push(Waiting {
                kind,
                queries: copy(),
                reply,
            });
            drop(state);
            match replies.recv() {
                Ok(Reply::Answer(found)) => {
                    job.count_shared_launch();
                    return job.check().map(|()| found);
                }
                Ok(Reply::Turn) => state = self.0.lock(),
                // The search that took this one along failed, perhaps for reasons of its own.
                Err(_) => return run(queries),
            }
        }
        let turn = Turn(self);
        let taken = Vec::from_iter(
            state
                .waiting
                .extract_if(.., |other| other.kind == kind)
                .take(MOST_TAKEN),
        );
        drop(state);
        if taken.is_empty() {
            return run(queries);
        }

        let mut all = copy();
        taken
            .iter()
            .for_each(|other| all.push(other.queries.values()));
        let found = run(&Rows::new([all.vectors()]))?;
        drop(turn);
        let mut first = 0;
        let mut next = |len: usize| {
            let (start, valid) = (first, &found.valid_queries[first..first + len]);
            first += len;
            Found::assemble(valid, Report::default(), |query, matches| {
                matches.extend(found.matches(start + query))
            })
        };
        let own = next(count);
        for other in taken {
            other
                .reply
                .send(Reply::Answer(next(other.queries.vectors().len())))
                .ok();
        }
        Ok(own)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        if state.waiting.is_empty() {
            state.running -= 1;
        } else {
            let oldest = state.waiting.remove(0);
            drop(state);
            oldest.reply.send(Reply::Turn).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::thread;

    use super::*;
    use crate::Error;
    use crate::device::Placement;
    use crate::distance::Metric;
    use crate::neighbors::Match;
    use crate::vectors::Vectors;

    /// The first two searches run until all the others wait. The fourth call fails.
    #[test]
    fn each_search_gets_its_own_answer_though_another_fails() {
        let (pool, calls, job) = (
            Pool::default(),
            AtomicUsize::new(0),
            Job::on(Placement::Cpu),
        );
        let released = std::sync::OnceLock::new();
        let ask = |number: usize| {
            let (value, k) = ([number as f64], 1 + number % 2);
            let run = |rows: &Rows<'_>| {
                let call = calls.fetch_add(1, Relaxed);
                released.wait();
                let echo = |query, matches: &mut Vec<Match>| {
                    matches.push(Match {
                        distance: rows.row(query).to_f64()[0],
                        row: k,
                    });
                };
                (call != 3)
                    .then(|| Found::assemble(&vec![true; rows.len()], Report::default(), echo))
                    .ok_or(Error::Cancelled)
            };
            let queries = Rows::new([Vectors::dense(&value[..], 1)]);
            let found = pool.search(
                &job,
                (Search::nearest(Metric::L2, k), None),
                (&queries, 1),
                run,
            );
            found.map(|found| {
                assert_eq!(
                    (found.distances, found.rows),
                    (value.to_vec(), vec![k as u32])
                )
            })
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..22).map(|number| scope.spawn(move || ask(number))));
            while pool.0.lock().waiting.len() < 20 {
                thread::yield_now();
            }
            released.get_or_init(|| ());
            let results = threads.into_iter().map(|thread| thread.join().unwrap());
            assert_eq!(results.filter(Result::is_err).count(), 1);
        });
        assert!(calls.into_inner() < 16 && pool.0.lock().running == 0);
    }
}

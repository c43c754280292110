//! The scan on the CPU: list by list, for all the queries that probe each.

mod centres;
mod panels;

use std::sync::OnceLock;

use half::f16;
use half::slice::HalfFloatSliceExt;
use parking_lot::Mutex;
use rayon::prelude::*;

pub(super) use centres::train;
pub(super) use panels::Panels;

use super::layout::NONE;
use super::plan::{Loaded, Queries, Searching};
use super::walk::{Walk, Walker};
use super::{Found, Index};
use crate::Result;
use crate::distance::Metric;
use crate::neighbors::best::Best;
use crate::neighbors::sieve::{LANES, Sieve};
use crate::neighbors::{self, pieces};
use centres::{BLOCK_QUERIES, Rounder, Scores, panels_of};

/// The queries that are scanned together, at most, and their probes.
const CHUNK_QUERIES: usize = 1 << 15;
const CHUNK_PROBES: usize = 1 << 24;
/// The queries that are multiplied by a list at a time.
const TILE_QUERIES: usize = 96;
/// A thread is worth waking for this many products of two values.
const TASK_VALUES: usize = 1 << 22;

pub(super) struct Batch<'a> {
    searching: &'a Searching<'a>,
    queries: &'a Queries<'a>,
    valid: Vec<bool>,
}

/// What a thread keeps from list to list.
#[derive(Default)]
struct Scratch {
    biases: Vec<f32>,
    products: Vec<f32>,
}

impl<'a> Batch<'a> {
    pub fn load(searching: &'a Searching<'a>, queries: &'a Queries<'a>) -> Result<Self> {
        let valid = queries
            .rows
            .validate(searching.index.metric, Some(searching.index.dim))?;
        Ok(Self {
            searching,
            queries,
            valid,
        })
    }

    /// Calls `work` with a sieve for the queries from each `first` on, and returns what the sieves found.
    fn in_chunks(
        &self,
        depth: usize,
        mut work: impl FnMut(usize, &neighbors::Batch<'_>, &Sieve<'_>) -> Result<()>,
    ) -> Result<Found> {
        let Searching {
            job,
            index,
            rows,
            request,
            ..
        } = self.searching;
        let mut lists = Vec::with_capacity(self.valid.len());
        for chunk in pieces(
            0..self.valid.len(),
            (CHUNK_PROBES / depth.max(request.search.k)).clamp(1, CHUNK_QUERIES),
        ) {
            let batch = neighbors::Batch {
                job,
                search: &request.search,
                dim: index.dim,
                base: rows,
                queries: &self.queries.rows.slice(chunk.clone()),
                groups: &[],
                best: Best::new(&request.search, chunk.len()),
            };
            let sieve = Sieve::new(
                &batch,
                0..chunk.len(),
                &self.valid[chunk.clone()],
                &index.frame,
                index.bound(),
            );
            work(chunk.start, &batch, &sieve)?;
            sieve.finish()?;
            lists.append(&mut batch.best.finish());
        }
        Ok(Found::from_lists(&lists, &self.valid))
    }

    /// Calls `visit(scores, centres, place in the block, query, its share of out)` for each of a sieve's queries.
    fn with_centres<T: Send>(
        &self,
        sieve: &Sieve<'_>,
        out: &mut [T],
        each: usize,
        visit: impl Fn(&mut Scores, &Panels, usize, usize, &mut [T]) + Sync,
    ) -> Result<()> {
        let Searching { job, index, .. } = self.searching;
        let Some(clusters) = &index.clusters else {
            return Ok(());
        };
        let centres = kept(index, &index.cpu_centres, || {
            panels_of(job, &clusters.centres, index.dim, |centre| {
                clusters.biases[centre]
            })
        })?;
        let block = (out.len() / each)
            .div_ceil(rayon::current_num_threads())
            .clamp(6, BLOCK_QUERIES);
        let blocks = out.chunks_mut(block * each).enumerate();
        share_out(
            blocks.len(),
            blocks,
            |(scores, halves): &mut (Scores, Vec<f16>), (number, out)| {
                let queries = number * block..number * block + out.len() / each;
                halves.resize(queries.len() * index.dim, f16::ZERO);
                halves.convert_from_f32_slice(sieve.rounded(queries.clone()));
                scores.compute(centres, halves, index.dim);
                for (place, (query, out)) in queries.zip(out.chunks_mut(each)).enumerate() {
                    visit(scores, centres, place, query, out);
                }
                job.check()
            },
        )
    }

    /// Searches each task's list for its queries.
    fn run(
        &self,
        batch: &neighbors::Batch<'_>,
        sieve: &Sieve<'_>,
        tasks: &[(usize, &[u32])],
    ) -> Result<()> {
        let Searching {
            job,
            index,
            rows,
            filter,
            ..
        } = self.searching;
        let panels = columns(self.searching)?;
        // Reading a list costs about as much as multiplying it by six queries.
        let values = |(list, queries): &(usize, &[u32])| {
            index.layout.columns(*list).len() * (6 + queries.len()) * index.dim
        };
        let threads = tasks.iter().map(values).sum::<usize>() / TASK_VALUES;
        share_out(
            threads,
            tasks.iter(),
            |scratch: &mut Scratch, &(list, queries)| {
                job.check()?;
                let columns = index.layout.columns(list);
                let own = &index.layout.rows[columns.clone()];
                let is_eligible = |row: u32| {
                    row != NONE && filter.is_none_or(|filter| filter.contains(row as usize))
                };
                let Some(panels) = panels else {
                    let eligible = own.iter().filter(|&&row| is_eligible(row));
                    let (vectors, mut matches) = (
                        Vec::from_iter(eligible.map(|&row| (row as usize, rows.row(row as usize)))),
                        Vec::new(),
                    );
                    return queries.iter().try_for_each(|&query| {
                        batch.measure(query as usize, vectors.iter().copied(), &mut matches)
                    });
                };
                let Scratch { biases, products } = scratch;
                biases.clear();
                biases.extend(&panels.biases[columns.clone()]);
                if filter.is_some() {
                    let hidden = biases
                        .iter_mut()
                        .zip(own)
                        .filter(|(_, row)| !is_eligible(**row));
                    hidden.for_each(|(bias, _)| *bias = f32::NAN);
                }
                biases.resize(columns.len().next_multiple_of(LANES), f32::NAN);
                for queries in queries.chunks(TILE_QUERIES) {
                    queries
                        .iter()
                        .for_each(|&query| sieve.prefetch(query as usize));
                    let operands = queries
                        .iter()
                        .map(|&query| sieve.rounded(query as usize..query as usize + 1));
                    products.resize(queries.len() * biases.len(), 0.0);
                    panels.multiply(&Vec::from_iter(operands), columns.clone(), products);
                    for (&query, products) in queries.iter().zip(products.chunks(biases.len())) {
                        sieve.admit(query as usize, products, biases, |column| own[column])?;
                    }
                }
                Ok(())
            },
        )
    }
}

impl Loaded for Batch<'_> {
    fn scan(&mut self, depth: usize) -> Result<Found> {
        self.in_chunks(depth, |first, batch, sieve| {
            // A list above a query.
            let mut pairs = vec![u64::MAX; batch.queries.len() * depth];
            self.with_centres(
                sieve,
                &mut pairs,
                depth,
                |scores, centres, place, query, pairs| {
                    if self.valid[first + query] {
                        let lists = scores.nearest(centres, place, sieve.weight(query), depth);
                        pairs
                            .iter_mut()
                            .zip(lists)
                            .for_each(|(pair, list)| *pair = u64::from(list) << 32 | query as u64);
                    }
                },
            )?;
            pairs.retain(|&pair| pair != u64::MAX);
            pairs.par_sort_unstable();
            let queries = Vec::from_iter(pairs.iter().map(|&pair| pair as u32));
            let (mut tasks, mut rest) = (Vec::new(), &queries[..]);
            for probing in pairs.chunk_by(|a, b| a >> 32 == b >> 32) {
                let own = rest.split_off(..probing.len()).unwrap_or_default();
                tasks.extend(
                    own.chunks(8 * TILE_QUERIES)
                        .map(|queries| ((probing[0] >> 32) as usize, queries)),
                );
            }
            self.run(batch, sieve, &tasks)
        })
    }

    fn exact(&mut self) -> Result<Found> {
        if let Some(found) = self.searching.unprepared_exact(self.queries) {
            return found;
        }
        let lists = self.searching.index.layout.lists();
        self.in_chunks(1, |first, batch, sieve| {
            let queries = Vec::from_iter(
                (0..batch.queries.len() as u32).filter(|&query| self.valid[first + query as usize]),
            );
            let shares = queries.chunks(5 * TILE_QUERIES);
            let tasks = shares.flat_map(|queries| (0..lists).map(move |list| (list, queries)));
            self.run(batch, sieve, &Vec::from_iter(tasks))
        })
    }

    fn walk(&mut self, walk: &Walk<'_>) -> Result<(Found, Vec<usize>)> {
        let (searching, queries) = (self.searching, &self.queries.rows);
        let depth = walk.depth(searching.index.layout.lists());
        let mut starts = vec![0; self.valid.len() * depth];
        self.in_chunks(1, |first, batch, sieve| {
            let starts = &mut starts[first * depth..][..batch.queries.len() * depth];
            self.with_centres(
                sieve,
                starts,
                depth,
                |scores, centres, place, query, starts| {
                    if self.valid[first + query] {
                        let lists = scores.nearest(centres, place, sieve.weight(query), depth);
                        (starts.iter_mut().zip(lists)).for_each(|(start, list)| *start = list);
                    }
                },
            )
        })?;
        let each = starts.par_chunks(depth).enumerate();
        let walked = each.map_init(Walker::default, |walker, (query, starts)| {
            match self.valid[query] {
                true => walker.walk(searching, walk, (query, queries.row(query)), starts),
                false => Ok(Some(Vec::new())),
            }
        });
        let lists: Vec<_> = walked.collect::<Result<_>>()?;
        let short = (0..lists.len())
            .filter(|&query| lists[query].is_none())
            .collect();
        let lists = Vec::from_iter(lists.into_iter().map(Option::unwrap_or_default));
        Ok((Found::from_lists(&lists, &self.valid), short))
    }

    fn rank(&mut self, lists: &mut [u32], each: usize) -> Result<()> {
        let count = self.searching.index.layout.lists();
        let ranked = self.in_chunks(1, |first, batch, sieve| {
            let lists = &mut lists[first * each..][..batch.queries.len() * each];
            self.with_centres(
                sieve,
                lists,
                each,
                |scores, centres, place, query, lists| {
                    let mut ranks = vec![0; count];
                    let order = scores.sorted(centres, place, sieve.weight(query), count);
                    order
                        .zip(0..)
                        .for_each(|(list, rank)| ranks[list as usize] = rank);
                    lists
                        .iter_mut()
                        .for_each(|list| *list = ranks[*list as usize]);
                },
            )
        });
        ranked.map(drop)
    }
}

/// The rows' operand, if scores are used.
fn columns<'a>(searching: &Searching<'a>) -> Result<Option<&'a Panels>> {
    let Searching {
        job, index, rows, ..
    } = searching;
    let write = |rounder: &mut Rounder, column: usize, halves: &mut [f16]| match index.layout.rows
        [column]
    {
        NONE => f32::NAN,
        row => index.bound().bias(
            index.metric == Metric::Dot,
            rounder.place(&index.frame, rows.row(row as usize), halves),
        ),
    };
    let make = || Panels::new(job, index.dim, index.layout.rows.len(), write);
    searching
        .is_scored()
        .then(|| kept(index, &index.cpu_columns, make))
        .transpose()
}

fn kept<'a>(
    index: &Index,
    place: &'a OnceLock<Panels>,
    make: impl FnOnce() -> Result<Panels>,
) -> Result<&'a Panels> {
    if let Some(panels) = place.get() {
        return Ok(panels);
    }
    let _loading = index.lock_loading();
    match place.get() {
        Some(panels) => Ok(panels),
        None => make().map(|panels| place.get_or_init(|| panels)),
    }
}

/// Hands the items, in order, to at most this many threads. Each keeps one scratch throughout, as the faults
/// of fresh pages would cost as much as the work.
fn share_out<S: Default, T>(
    threads: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut S, T) -> Result<()> + Sync,
) -> Result<()> {
    let items = Mutex::new(items);
    let workers = (0..threads.clamp(1, rayon::current_num_threads())).into_par_iter();
    workers.with_max_len(1).try_for_each(|_| {
        let mut scratch = S::default();
        std::iter::from_fn(|| items.lock().next()).try_for_each(|item| work(&mut scratch, item))
    })
}

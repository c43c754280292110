//! Times the building and searching of a segment, and measures the recall. `benches/index_kernels.py`
//! writes the inputs and runs this.
//!
//! Arguments: files of raw `f32` for the rows and the queries, the dimension, and then any number of cases.
//! A case is `build` or `search` or `graph`, and then settings that differ from the defaults, as in
//! `search,k=1000,recall=0.99,queries=1,pass=0.01,threads=64,algorithm=cagra,blocks=8,device=cpu`. A search uses the last
//! segment that was built, and its `metric`.

use std::collections::HashMap;
use std::error::Error;
use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs, io, thread};

use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::graph::{Graph, Report};
use datafusion_cuda_kernels::index::{Algorithm, Found, Part, Request, Segment, Source, search};
use datafusion_cuda_kernels::neighbors::{Rows, Search, Searcher};
use datafusion_cuda_kernels::vectors::Vectors;
use rand::prelude::*;
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// As in the shell. The system's allocator maps fresh pages for every large answer.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The queries whose recall is measured, at k = 10. Larger k take fewer.
const CHECKED_QUERIES: usize = 2000;
/// Larger tables are checked by the segment's own exact search, as a second copy might not fit the GPU.
const MOST_PLAIN_BYTES: usize = 4 << 30;
/// A case is repeated for about this many seconds.
const SECONDS: f64 = 0.15;
/// One that takes this long is timed once.
const SLOW: f64 = 3.0;

struct Table {
    bytes: Vec<u8>,
    dim: usize,
}

impl Source for Table {
    fn vectors(&self) -> Vec<Vectors<'_>> {
        vec![Vectors::dense(
            bytemuck::cast_slice::<_, f32>(&self.bytes),
            self.dim,
        )]
    }
}

struct Case<'a>(HashMap<&'a str, &'a str>);

impl Case<'_> {
    fn text(&self, name: &str, default: &'static str) -> &str {
        self.0.get(name).unwrap_or(&default)
    }

    fn algorithm(&self) -> Result<Algorithm> {
        let found = Algorithm::ALL
            .into_iter()
            .find(|algorithm| algorithm.name() == self.text("algorithm", "auto"));
        Ok(found.ok_or("unknown algorithm")?)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let [rows, queries, dim, cases @ ..] = &arguments[..] else {
        return Err("usage: index ROWS QUERIES DIM CASE...".into());
    };
    let table = |path: &str| {
        Result::<_>::Ok(Arc::new(Table {
            bytes: read(path)?,
            dim: dim.parse()?,
        }))
    };
    let (rows, queries, mut segment) = (table(rows)?, table(queries)?, None);
    for text in cases {
        let case = Case(
            text.split(',')
                .map(|item| item.split_once('=').unwrap_or((item, "")))
                .collect(),
        );
        let job = Job::on(case.text("device", "gpu").parse()?);
        let metric = Metric::parse(case.text("metric", "l2"), None)?;
        print!("d{dim} {text:<42}");
        if case.0.contains_key("build") {
            segment.take();
            let build = || {
                Ok(Segment::build(
                    &job,
                    rows.clone(),
                    metric,
                    case.algorithm()?,
                )?)
            };
            let (seconds, built) = time(build)?;
            let info = segment.insert(built).info();
            print!(
                "{:>9.3} ms, {} clusters, {} MB resident",
                1e3 * seconds,
                info.clusters,
                info.device_bytes / 1_000_000
            );
        } else if case.0.contains_key("graph") {
            let graph = Graph {
                recall: case.text("recall", "0.95").parse()?,
                ..Graph::exact(Search::nearest(metric, case.text("k", "32").parse()?))
            };
            let (rows, mut report) = (Rows::new(rows.vectors()), Report::default());
            let whole = 0..rows.len();
            let (seconds, ()) = time(|| {
                Ok(graph.build(
                    &job,
                    &rows,
                    std::slice::from_ref(&whole),
                    &mut report,
                    &mut |_| Ok(()),
                )?)
            })?;
            print!(
                "{:>9.3} ms, estimated recall {:.4}",
                1e3 * seconds,
                report.estimated_recall()
            );
        } else {
            time_search(
                &job,
                &case,
                segment.as_ref().ok_or("build first")?,
                &rows,
                queries.vectors()[0],
            )?;
        }
        println!(", peak {} MB", job.budget().peak() / 1_000_000);
    }
    Ok(())
}

/// On all threads, as one takes a minute over ten million rows.
fn read(path: &str) -> io::Result<Vec<u8>> {
    const PART: usize = 64 << 20;
    let mut bytes = vec![0; fs::metadata(path)?.len() as usize];
    bytes
        .par_chunks_mut(PART)
        .enumerate()
        .try_for_each(|(index, part)| {
            let mut file = fs::File::open(path)?;
            file.seek(io::SeekFrom::Start((index * PART) as u64))?;
            file.read_exact(part)
        })?;
    Ok(bytes)
}

fn time_search(
    job: &Job,
    case: &Case<'_>,
    segment: &Segment,
    rows: &Table,
    queries: Vectors<'_>,
) -> Result<()> {
    let request = Request {
        search: Search::nearest(segment.metric(), case.text("k", "10").parse()?),
        recall: case.text("recall", "0.95").parse()?,
        algorithm: case.algorithm()?,
    };
    segment.set_walk_blocks(case.text("blocks", "0").parse()?);
    let (pass, mut rng): (f64, _) = (case.text("pass", "1").parse()?, StdRng::seed_from_u64(0));
    let eligible = Vec::from_iter((0..segment.len() as u32).filter(|_| rng.random_bool(pass)));
    let mut bitmap = vec![0u8; segment.len().div_ceil(8)];
    eligible
        .iter()
        .for_each(|&row| bitmap[row as usize / 8] |= 1 << (row % 8));
    let parts = [Part {
        segment,
        filter: (pass < 1.0).then_some(&bitmap),
    }];
    let len = queries.len().min(case.text("queries", "10000").parse()?);
    let batches = queries.len() / len;
    let answer = |batch: usize| -> Result<Found> {
        let first = batch % batches * len;
        Ok(search(
            job,
            &parts,
            &Rows::new([queries.slice(first..first + len)]),
            &request,
            None,
        )?)
    };

    let checked = (CHECKED_QUERIES * 10 / request.search.k.max(10))
        .max(64)
        .min(batches * len);
    let answers: Vec<_> = (0..checked.div_ceil(len))
        .map(answer)
        .collect::<Result<_>>()?;
    let asked = Rows::new([queries.slice(0..checked)]);
    let truth = if rows.bytes.len() <= MOST_PLAIN_BYTES {
        Searcher::new(
            job,
            Rows::new(rows.vectors()).ordered(&eligible),
            request.search,
        )?
        .search_all(&asked)?
    } else {
        let found = search(
            job,
            &parts,
            &asked,
            &Request {
                algorithm: Algorithm::Exact,
                ..request
            },
            None,
        )?;
        (0..checked)
            .map(|query| found.matches(query).collect())
            .collect()
    };
    let (mut hits, mut total) = (0, 0);
    for (query, truth) in truth.iter().enumerate() {
        let (found, kth) = (
            answers[query / len].matches(query % len),
            truth[truth.len() - 1].distance,
        );
        assert_eq!(found.len(), truth.len());
        hits += found
            .filter(|found| found.distance <= kth + 1e-12 * kth.abs())
            .count();
        total += truth.len();
    }
    job.budget().restart_peak();

    let threads: usize = case.text("threads", "1").parse()?;
    let mut batch = 0;
    let (seconds, _) = match threads {
        1 => time(|| answer((batch += 1, batch).1).map(drop))?,
        _ => {
            let each = (100 / len).max(1);
            let work = |thread: usize| {
                (0..each).try_for_each(|call| answer(thread * each + call).map(drop))
            };
            let all = || {
                thread::scope(|scope| {
                    let handles = Vec::from_iter(
                        (0..threads).map(|thread| scope.spawn(move || work(thread))),
                    );
                    handles
                        .into_iter()
                        .try_for_each(|handle| handle.join().map_err(|_| "a thread panicked")?)
                })
            };
            (time(all)?.0 / (threads * each) as f64, ())
        }
    };
    let report = answers[0].report;
    print!(
        "{:>9.3} ms, recall {:.4} (estimated {:.4}), {}",
        1e3 * seconds,
        hits as f64 / total as f64,
        report.estimated_recall(),
        report.algorithm()
    );
    Ok(())
}

/// The median time after a warm-up, and the last answer.
fn time<T>(mut run: impl FnMut() -> Result<T>) -> Result<(f64, T)> {
    let mut seconds = Vec::new();
    loop {
        let start = Instant::now();
        let answer = run()?;
        seconds.push(start.elapsed().as_secs_f64());
        if seconds[1..].iter().sum::<f64>() > SECONDS || seconds[0] > SLOW {
            let timed = usize::from(seconds.len() > 1);
            seconds[timed..].sort_by(f64::total_cmp);
            return Ok((seconds[(timed + seconds.len()) / 2], answer));
        }
    }
}

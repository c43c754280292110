//! Times the exact search, after checking a sample of its answers. `benches/neighbors_kernels.py`
//! writes the inputs and runs this.
//!
//! Arguments: files of raw `f32` for the base and the queries, the dimension, and then any number of
//! `DEVICE:METRIC:K`. A device is `cpu`, `gpu`, or `portable` for the GPU without Hopper's instructions.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::neighbors::{Match, Rows, Search, Searcher};
use datafusion_cuda_kernels::primitives::product::Product;
use datafusion_cuda_kernels::vectors::Vectors;
use rayon::prelude::*;

const CHECKED_QUERIES: usize = 4;
const RUNS: usize = 5;
/// A search that takes this many seconds is timed once.
const SLOW: f64 = 0.5;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let [base, queries, dim, cases @ ..] = &arguments[..] else {
        return Err("usage: neighbors BASE QUERIES DIM DEVICE:METRIC:K...".into());
    };
    let (base, queries, dim) = (fs::read(base)?, fs::read(queries)?, dim.parse()?);
    let [base, queries] = [&base, &queries]
        .map(|bytes| Rows::new([Vectors::dense(bytemuck::cast_slice::<_, f32>(bytes), dim)]));
    for case in cases {
        let [device, metric, k] = case.split(':').collect::<Vec<_>>()[..] else {
            return Err(format!("{case} is not DEVICE:METRIC:K").into());
        };
        let mut search = Search::nearest(Metric::parse(metric, None)?, k.parse()?);
        if device == "portable" {
            search.product = Product::Portable;
        }
        let job = Job::on(if device == "portable" {
            Placement::Gpu
        } else {
            device.parse()?
        });
        let searcher = || Searcher::new(&job, base.clone(), search);
        let mut resident = searcher()?;
        print!("d{dim} {case:<20}");
        if device != "cpu" {
            check(&search, &base, &queries, &resident.search_all(&queries)?);
            let (seconds, _) = time(|| searcher()?.search_all(&queries))?;
            print!(
                "{:>8.1} ms with the upload, {:>5} MB of device memory,",
                1e3 * seconds,
                job.budget().peak() >> 20
            );
        }
        let (seconds, matches) = time(|| resident.search_all(&queries))?;
        check(&search, &base, &queries, &matches);
        println!("{:>8.1} ms", 1e3 * seconds);
    }
    Ok(())
}

/// The median time after a warm-up, and the last answer.
fn time<T, E>(mut run: impl FnMut() -> Result<T, E>) -> Result<(f64, T), E> {
    let mut seconds = Vec::new();
    loop {
        let start = Instant::now();
        let answer = run()?;
        seconds.push(start.elapsed().as_secs_f64());
        if seconds.len() > RUNS || seconds[0] > SLOW {
            seconds.sort_by(f64::total_cmp);
            return Ok((seconds[(seconds.len() - 1) / 2], answer));
        }
    }
}

fn check(search: &Search, base: &Rows<'_>, queries: &Rows<'_>, matches: &[Vec<Match>]) {
    assert!(matches.iter().all(|matches| matches.len() == search.k));
    for query in (0..queries.len()).step_by(queries.len().div_ceil(CHECKED_QUERIES)) {
        let distance = |row| {
            search
                .metric
                .distance(queries.row(query), base.row(row))
                .unwrap()
                .unwrap()
        };
        let mut all: Vec<_> = (0..base.len())
            .into_par_iter()
            .map(|row| (distance(row), row))
            .collect();
        all.par_sort_by(|a, b| a.0.total_cmp(&b.0));
        let rows = matches[query].iter().map(|found| found.row);
        assert!(
            rows.eq(all[..search.k].iter().map(|pair| pair.1)),
            "query {query} is wrong"
        );
    }
}

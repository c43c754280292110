//! Times the digest engine alone: `cargo bench -p datafusion-cuda-kernels --bench percentile -- [PART...]`.
//!
//! The parts are `gpu` and `cpu` (rows from host memory, as the SQL aggregate feeds them), and
//! `kernels` (data already on the device). `ROWS` and `GROUP_COUNTS` shape the first two.

use std::time::Instant;
use std::{env, thread};

use datafusion_cuda_kernels::Result;
use datafusion_cuda_kernels::device::{Job, Placement, Stream};
use datafusion_cuda_kernels::digest::gpu::{Cut, Merge, Sorted, Sources};
use datafusion_cuda_kernels::digest::{Collector, Domain, Output, Rows, Spec, State};
use datafusion_cuda_kernels::primitives::rows::Layout;
use rand::prelude::*;
use rand_distr::LogNormal;
use rayon::prelude::*;

const BATCH: usize = 8_192;

fn main() -> Result<()> {
    let parts: Vec<String> = env::args()
        .skip(1)
        .filter(|part| part != "--bench")
        .collect();
    let wants = |name: &str| parts.is_empty() || parts.iter().any(|part| part == name);
    let rows = env::var("ROWS")
        .ok()
        .and_then(|rows| rows.parse().ok())
        .unwrap_or(320_000_000);
    let latency = LogNormal::new(3.0, 1.5).expect("valid parameters");
    let values: Vec<f64> = generate(rows, 0, |rng| rng.sample(latency));
    let counts = env::var("GROUP_COUNTS").unwrap_or("1 64 10000 1000000".into());
    for groups in counts
        .split(' ')
        .filter_map(|count| count.parse::<u32>().ok())
    {
        let ids = generate(rows, 1, |rng| rng.random_range(0..groups));
        for placement in [Placement::Gpu, Placement::Cpu] {
            if wants(&placement.to_string()) {
                aggregate(&Job::on(placement), &values, &ids, groups as usize)?;
            }
        }
    }
    if wants("kernels") {
        let stream = Job::on(Placement::Gpu).stream()?;
        cut_sorted(&stream, &values)?;
        merge_pairs(&stream, &values)?;
    }
    Ok(())
}

fn generate<T: Clone + Default + Send>(
    len: usize,
    seed: u64,
    make: impl Fn(&mut SmallRng) -> T + Sync,
) -> Vec<T> {
    let mut values = vec![T::default(); len];
    values
        .par_chunks_mut(1 << 20)
        .enumerate()
        .for_each(|(index, chunk)| {
            let mut rng = SmallRng::seed_from_u64(seed << 32 | index as u64);
            chunk.fill_with(|| make(&mut rng));
        });
    values
}

/// The median of five runs after a first, in milliseconds.
fn time(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..6 {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[3])
}

fn aggregate(job: &Job, values: &[f64], ids: &[u32], groups: usize) -> Result<()> {
    let output = Output::Percentiles(vec![0.99]);
    let spec = Spec {
        domain: Domain::Float,
        weighted: false,
        centroids: 500,
        output,
    };
    let threads = rayon::current_num_threads();
    let collect = |thread: usize| {
        let mut collector = Collector::new(spec.clone(), job.clone(), groups > 1, threads);
        let batches = values.chunks(BATCH).zip(ids.chunks(BATCH));
        for (values, ids) in batches.skip(thread).step_by(threads) {
            let rows = Rows {
                values: bytemuck::cast_slice(values),
                weights: None,
            };
            collector.push(rows, ids, groups)?;
        }
        collector.seal().map(|()| collector)
    };
    let (mut answer, mut ending) = (0.0, 0.0);
    let median = time(|| {
        let mut all = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads)
                .map(|index| scope.spawn(move || collect(index)))
                .collect();
            workers
                .into_iter()
                .map(|worker| worker.join().expect("no panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let start = Instant::now();
        let states = all.remove(0).finish(all, groups)?.states;
        ending = start.elapsed().as_secs_f64() * 1e3;
        if let State::Answer([bits]) = State::parse(Domain::Float, states.get(0))? {
            answer = f64::from_bits(*bits);
        }
        Ok(())
    })?;
    let first = || values.par_iter().zip(ids).filter(|(_, id)| **id == 0);
    let rank =
        first().filter(|(value, _)| **value <= answer).count() as f64 / first().count() as f64;
    let (device, peak) = (job.placement(), job.budget().peak() >> 20);
    println!(
        "{device} {groups:>7} groups {median:7.1} ms, {ending:5.1} to finish, {peak:5} MiB on the device, p99 at rank {rank:.5}"
    );
    Ok(())
}

/// Positive doubles are in the order of their keys once the sign bit is set.
fn sort<'a>(stream: &'a Stream, values: &[f64], groups: usize) -> Result<Sorted<'a>> {
    let keys = stream.alloc(values.len())?;
    stream.upload_with(&keys, 0..values.len(), 1, |start, slab: &mut [u64]| {
        (slab.iter_mut().zip(&values[start..])).for_each(|(key, value)| *key = (-value).to_bits());
    })?;
    let offsets = (0..=groups)
        .map(|group| (group * values.len() / groups) as u32)
        .collect();
    Sorted::new(stream, Domain::Float, Layout::KEY, keys, offsets)
}

fn cuts(groups: usize, centroids: u32) -> Vec<(usize, Cut)> {
    (0..groups)
        .map(|group| {
            (
                group,
                Cut {
                    centroids,
                    resolution: centroids,
                },
            )
        })
        .collect()
}

fn cut_sorted(stream: &Stream, values: &[f64]) -> Result<()> {
    for (rows, groups) in [1_000_000, 5_000_000]
        .into_iter()
        .flat_map(|rows| [1, 16, 64].map(|groups| (rows, groups)))
    {
        let Some(values) = values.get(..rows * groups) else {
            continue;
        };
        let sorted = sort(stream, values, groups)?;
        for centroids in [1_000, 10_000] {
            let cuts = cuts(groups, centroids);
            let median = time(|| sorted.cut(&cuts, true).and_then(|_| stream.synchronize()))?;
            let digests = sorted.cut(&cuts, true)?.download()?;
            let mean = values[..rows].iter().sum::<f64>() / rows as f64;
            assert!((digests[0].trimmed_mean(0.0, 1.0) / mean - 1.0).abs() < 1e-6);
            println!(
                "digests of {groups:2} x {rows} sorted rows, {centroids:5} centroids {median:7.3} ms"
            );
        }
    }
    Ok(())
}

/// A digest that is alone in its group is passed on as it is, so this merges two to a group.
fn merge_pairs(stream: &Stream, values: &[f64]) -> Result<()> {
    let count = (values.len() / 3_000).min(50_000) / 2 * 2;
    let digests = sort(stream, &values[..count * 3_000], count)?
        .cut(&cuts(count, 1_000), true)?
        .download()?;
    let merges: Vec<_> = digests
        .par_chunks(2)
        .map(|pair| Merge::new(pair.into(), 1))
        .collect();
    let sources = Sources::upload(stream, &merges.iter().collect::<Vec<_>>())?;
    assert!(
        sources
            .merge(true)?
            .download()?
            .iter()
            .all(|digest| digest.count() == 6_000)
    );
    let median = time(|| sources.merge(true).and_then(|_| stream.synchronize()))?;
    println!("merging {count} digests of 1000 centroids, two to a group {median:7.2} ms");
    Ok(())
}

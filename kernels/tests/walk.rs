//! The graph walk against a double-precision brute force.

use std::sync::Arc;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{Algorithm, Arrays, Request, Segment, Source};
use datafusion_cuda_kernels::neighbors::Rows;
use datafusion_cuda_kernels::vectors::Vectors;

use crate::Suite;
use crate::index::{Indexed, Table, bitmap, dense, line, request, stored_sample, surface, table};
use crate::neighbors::{HOSTILE, PLAIN, generate};

const DEGREE: usize = 32;

pub fn add(suite: &mut Suite) {
    suite.on_both("walk::recall_is_met", recall_is_met);
    suite.on_both("walk::metrics", metrics);
    suite.on_both("walk::every_row_finds_itself", every_row_finds_itself);
    suite.on_both("walk::hostile_data", hostile_data);
    suite.on_both("walk::large_k", large_k);
    suite.on_both("walk::filters_and_radius", filters_and_radius);
    suite.on_both("walk::arrays_reopen", arrays_reopen);
    suite.on_cpu("walk::a_stored_graph", a_stored_graph);
    suite.on_gpu("walk::modes_agree", modes_agree);
}

fn linked(job: &Job, source: Arc<dyn Source>, metric: Metric) -> Indexed {
    Indexed::new(job, source, metric, Algorithm::Cagra)
}

fn walk(metric: Metric, k: usize, recall: f64) -> Request {
    request(metric, k, recall, Algorithm::Cagra)
}

/// The recall of a batch in which every query walks.
fn walked(job: &Job, indexed: &Indexed, queries: &Rows<'_>, request: &Request) -> f64 {
    let (recall, found) = indexed.recall(job, queries, request, None);
    assert_eq!(found.report.by_walk, queries.len(), "{request:?}");
    recall
}

fn recall_is_met(job: &Job) {
    let indexed = linked(job, table(generate(1, 6000, 40, PLAIN), 40), Metric::L2);
    let like = generate(2, 400, 40, PLAIN);
    let unlike = generate(3, 400, 40, |_, k, x| if k < 4 { 9.0 * x } else { 0.0 });
    for (k, wanted) in [(1, 0.9), (10, 0.95), (50, 0.99)] {
        let request = walk(Metric::L2, k, wanted);
        let few = indexed.recall_of_few(job, &like, &request, None);
        assert!(few >= wanted - 0.015 && few < 1.0, "{few} for {request:?}");
        for values in [&like, &unlike] {
            let recall = walked(job, &indexed, &dense(values, 40), &request);
            assert!(recall >= wanted - 0.01, "{recall} for {request:?}");
        }
    }
}

/// A thread each, as most of the time goes on compiling kernels.
fn metrics(job: &Job) {
    let one = |(metric, dim): (Metric, usize)| {
        let mut values = surface(4, 2300, dim);
        if metric == Metric::Dot {
            (values.iter_mut().enumerate())
                .for_each(|(at, value)| *value *= (1 + at / dim % 30) as f64);
        }
        let bytes = Vec::from_iter(
            values
                .iter()
                .map(|value| ((1u32 << (4.0 * value + 4.0) as u32) - 1) as u8),
        );
        let (source, queries): (Arc<dyn Source>, _) = match metric {
            Metric::BitHamming => {
                let values = bytes[300 * dim..].to_vec();
                (
                    Arc::new(Table { values, dim }),
                    Rows::new([Vectors::dense(&bytes[..300 * dim], dim)]),
                )
            }
            _ => (
                table(values[300 * dim..].to_vec(), dim),
                dense(&values[..300 * dim], dim),
            ),
        };
        let recall = walked(
            job,
            &linked(job, source, metric),
            &queries,
            &walk(metric, 10, 0.95),
        );
        assert!(recall >= 0.94, "{metric}: {recall}");
    };
    std::thread::scope(|scope| {
        for case in [
            (Metric::L2, 130),
            (Metric::SquaredL2, 7),
            (Metric::Cosine, 64),
            (Metric::Dot, 20),
            (Metric::L1, 20),
            (Metric::BitHamming, 16),
            (Metric::BitHamming, 9),
        ] {
            scope.spawn(move || one(case));
        }
    });
}

/// Two clouds that share no neighbour, of which half precision cannot resolve both.
fn every_row_finds_itself(job: &Job) {
    let values = generate(5, 400, 8, |row, _, x| x + (row / 200) as f64 * 10_000.0);
    let indexed = linked(job, table(values.clone(), 8), Metric::L2);
    let found = indexed.search(job, &dense(&values, 8), &walk(Metric::L2, 1, 0.95), None);
    assert!(found.rows.into_iter().eq(0..400) && found.report.by_walk >= 200);

    let links: Vec<[u32; DEGREE]> =
        bytemuck::pod_collect_to_vec(&indexed.segment.arrays()["links"]);
    for start in [0, 399] {
        let (mut reached, mut waiting) = ([false; 400], vec![start]);
        while let Some(row) = waiting.pop() {
            let is_new = |&&other: &&u32| !std::mem::replace(&mut reached[other as usize], true);
            waiting.extend(links[row as usize].iter().filter(is_new));
        }
        assert!(!reached.contains(&false));
    }
}

fn hostile_data(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        let mut values = generate(seed, 1100, 9, shape);
        (values.iter_mut().step_by(997)).for_each(|value| *value = f64::NAN);
        let indexed = linked(job, table(values[900..].to_vec(), 9), Metric::L2);
        let (recall, _) = indexed.recall(
            job,
            &dense(&values[..900], 9),
            &walk(Metric::L2, 7, 0.95),
            None,
        );
        assert!(recall >= 0.93, "{name}: {recall}");
    }
}

fn large_k(job: &Job) {
    let indexed = linked(job, table(surface(6, 25_000, 12), 12), Metric::L2);
    let values = surface(7, 8, 12);
    for k in [1000, 10_000, 30_000] {
        let recall = walked(
            job,
            &indexed,
            &dense(&values, 12),
            &walk(Metric::L2, k, 0.95),
        );
        assert!(recall >= 0.95, "k = {k}: {recall}");
    }
}

fn filters_and_radius(job: &Job) {
    let indexed = linked(job, line(5000), Metric::L2);
    let (origin, request) = (dense(&[0.0, 0.0], 2), walk(Metric::L2, 20, 0.95));
    let far = bitmap(5000, |row| row >= 4990);
    assert!(
        indexed
            .search(job, &origin, &request, Some(&far))
            .rows
            .into_iter()
            .eq(4990..5000)
    );
    // The query's whole neighbourhood is hidden.
    let beyond = bitmap(5000, |row| row >= 2000);
    assert!(
        indexed
            .search(job, &origin, &request, Some(&beyond))
            .rows
            .into_iter()
            .eq(2000..2020)
    );
    let mut within = walk(Metric::L2, usize::MAX, 0.95);
    within.search.radius = 499.5;
    assert!(
        indexed
            .search(job, &origin, &within, None)
            .rows
            .into_iter()
            .eq(0..500)
    );

    let (indexed, values) = (
        linked(job, table(surface(8, 5000, 20), 20), Metric::L2),
        surface(9, 300, 20),
    );
    for every in [2, 30] {
        let filter = bitmap(5000, |row| row % every == 0);
        let (recall, found) = indexed.recall(job, &dense(&values, 20), &request, Some(&filter));
        assert!(
            recall >= 0.94 && found.report.by_walk > 290,
            "{recall}, {:?}",
            found.report
        );
    }
}

/// A graph is the same each time, is built when it is first asked for, and serves either device.
fn arrays_reopen(job: &Job) {
    let (source, values) = (table(surface(10, 2000, 12), 12), surface(11, 100, 12));
    let (queries, request) = (dense(&values, 12), walk(Metric::Cosine, 10, 0.9));
    let arrays = linked(job, Arc::clone(&source), Metric::Cosine)
        .segment
        .arrays();
    let late = Indexed::new(job, Arc::clone(&source), Metric::Cosine, Algorithm::Ivf);
    let expected = late.search(job, &queries, &request, None);
    assert!(arrays == late.segment.arrays());
    let opened = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::Cosine, &arrays).unwrap(),
        source,
    };
    assert_eq!(opened.search(job, &queries, &request, None), expected);
    assert!(walked(&Job::on(Placement::Cpu), &opened, &queries, &request) >= 0.9);
}

/// Each row links only to the next, and lists of 16 are said to find the nearest.
fn a_stored_graph(job: &Job) {
    let (source, mut arrays) = stored_sample();
    let rows = Rows::new(source.vectors()).len() as u32;
    let links = Vec::from_iter((0..rows).map(|row| [(row + 1) % rows; DEGREE]));
    let mut walk_array = [0f32; 13];
    walk_array[1] = 1.0;
    arrays.insert("links".into(), bytemuck::cast_slice(&links).to_vec());
    arrays.insert("walk".into(), bytemuck::cast_slice(&walk_array).to_vec());
    let open = |arrays: &Arrays| Segment::open(Arc::clone(&source), Metric::L2, arrays);
    let indexed = Indexed {
        segment: open(&arrays).unwrap(),
        source: Arc::clone(&source),
    };
    assert_eq!(
        walked(job, &indexed, &dense(&[3.2], 1), &walk(Metric::L2, 3, 0.9)),
        1.0
    );

    type Alteration = fn(&mut Vec<u8>);
    let alterations: [(&str, Alteration); 6] = [
        ("links", |bytes| bytes[1] = 1),
        ("links", |bytes| bytes[..4].fill(0xff)),
        ("links", |bytes| bytes.truncate(4 * DEGREE)),
        ("walk", |bytes| bytes[3] = 0x40),
        ("walk", |bytes| bytes[7] = 0x7f),
        ("walk", |bytes| bytes.truncate(4)),
    ];
    for (name, alter) in alterations {
        let mut altered = arrays.clone();
        altered.entry(name.into()).and_modify(alter);
        assert!(matches!(open(&altered), Err(Error::Invalid(text)) if text.contains(name)));
    }
}

/// At the largest k the tables are in global memory.
fn modes_agree(job: &Job) {
    for metric in [Metric::L2, Metric::L1] {
        let indexed = linked(job, table(surface(12, 12_000, 70), 70), metric);
        let values = surface(13, 5, 70);
        for k in [10, 1000, 8000] {
            let [one, several] = [1, 7].map(|blocks| {
                indexed.segment.set_walk_blocks(blocks);
                indexed.search(job, &dense(&values, 70), &walk(metric, k, 0.95), None)
            });
            assert!(
                one == several && one.report.by_walk == 5,
                "{metric}, k = {k}"
            );
        }
    }
}

//! A segment's arrays: reopened, from a stored sample, and altered.

use std::sync::Arc;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{Algorithm, Arrays, Segment, Source};

use super::{Indexed, dense, request, surface, table};
use crate::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_both("index::piles_of_copies_reopen", piles_of_copies_reopen);
    suite.on_both("index::arrays_reopen", arrays_reopen);
    suite.on_cpu("index::altered_arrays", altered_arrays);
}

/// 64 rows in two clumps, with the arrays that the first release wrote for them.
pub fn stored_sample() -> (Arc<dyn Source>, Arrays) {
    let values = (0..64)
        .map(|row| f64::from(row % 32 + row / 32 * 100))
        .collect();
    let homes = Vec::from_iter((0..64u32).map(|row| row / 32));
    let arrays: [(&str, &[u8]); 6] = [
        ("header", bytemuck::cast_slice(&[1u64, 16])),
        ("frame", bytemuck::cast_slice(&[0.5f64, 65.5])),
        ("centres", &[0x40, 0xce, 0x40, 0x4e]),
        ("biases", bytemuck::cast_slice(&[-312.5f32, -312.5])),
        ("homes", bytemuck::cast_slice(&homes)),
        ("recall", bytemuck::cast_slice(&[1f32; 4])),
    ];
    (
        table(values, 1),
        arrays
            .map(|(name, bytes)| (name.into(), bytes.to_vec()))
            .into(),
    )
}

/// Calibration learns nothing from these rows.
fn piles_of_copies_reopen(job: &Job) {
    for (distinct, algorithm) in [
        (1, Algorithm::Ivf),
        (40, Algorithm::Ivf),
        (1, Algorithm::Cagra),
        (40, Algorithm::Cagra),
    ] {
        let source = table((0..3000).map(|row| f64::from(row % distinct)).collect(), 1);
        let arrays = Indexed::new(job, Arc::clone(&source), Metric::L2, algorithm)
            .segment
            .arrays();
        let opened = Indexed {
            segment: Segment::open(Arc::clone(&source), Metric::L2, &arrays).unwrap(),
            source,
        };
        let request = request(Metric::L2, 100, 0.95, Algorithm::Ivf);
        assert_eq!(opened.recall(job, &dense(&[7.4], 1), &request, None).0, 1.0);
    }
}

fn arrays_reopen(job: &Job) {
    let (source, arrays) = stored_sample();
    let stored = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::L2, &arrays).unwrap(),
        source,
    };
    let found = stored.search(
        job,
        &dense(&[65.0, 66.0], 1),
        &request(Metric::L2, 2, 0.9, Algorithm::Ivf),
        None,
    );
    // Each query sees only its own clump.
    assert_eq!(
        (found.rows, found.distances),
        (vec![31, 30, 32, 33], vec![34.0, 35.0, 34.0, 35.0])
    );

    let (source, values) = (table(surface(10, 3000, 12), 12), surface(11, 40, 12));
    let built = Indexed::new(job, Arc::clone(&source), Metric::Cosine, Algorithm::Ivf);
    let arrays = built.segment.arrays();
    assert!(
        arrays
            == Indexed::new(job, Arc::clone(&source), Metric::Cosine, Algorithm::Ivf)
                .segment
                .arrays()
    );
    let opened = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::Cosine, &arrays).unwrap(),
        source,
    };
    let request = request(Metric::Cosine, 10, 0.8, Algorithm::Ivf);
    let expected = built.search(job, &dense(&values, 12), &request, None);
    for job in [job, &Job::on(Placement::Cpu)] {
        assert_eq!(
            opened.search(job, &dense(&values, 12), &request, None).rows,
            expected.rows
        );
    }
}

/// Arrays are refused, or else still give true matches.
fn altered_arrays(job: &Job) {
    let (source, arrays) = stored_sample();
    let mut refusals = 0;
    for (name, bytes) in &arrays {
        let flip = |at: usize, bits: u8| {
            Vec::from_iter(
                (bytes.iter().enumerate())
                    .map(|(index, byte)| if index == at { byte ^ bits } else { *byte }),
            )
        };
        let flipped =
            (0..bytes.len().min(16)).flat_map(|at| [1, 0x40, 0xff].map(|bits| flip(at, bits)));
        for altered in flipped.chain((0..bytes.len()).map(|len| bytes[..len].to_vec())) {
            let mut arrays = arrays.clone();
            arrays.insert(name.clone(), altered);
            match Segment::open(Arc::clone(&source), Metric::L2, &arrays) {
                Err(Error::Invalid(_)) => refusals += 1,
                opened => {
                    let indexed = Indexed {
                        segment: opened.unwrap(),
                        source: Arc::clone(&source),
                    };
                    indexed.recall(
                        job,
                        &dense(&[3.2], 1),
                        &request(Metric::L2, 3, 0.9, Algorithm::Ivf),
                        None,
                    );
                    assert_eq!(
                        indexed
                            .recall(
                                job,
                                &dense(&[3.2], 1),
                                &request(Metric::L2, 3, 1.0, Algorithm::Exact),
                                None
                            )
                            .0,
                        1.0
                    );
                }
            }
        }
    }
    assert!(refusals > 300);
    let mut newer = arrays.clone();
    newer.get_mut("header").unwrap()[0] = 2;
    assert!(
        Segment::open(source, Metric::L2, &newer)
            .err()
            .unwrap()
            .to_string()
            .contains("version 2")
    );
}

//! Damages stored digests and models at random. Each must be refused, or else be fit for use.
//! `FUZZ_ROUNDS` sets how many are tried.

use std::sync::Arc;

use datafusion_cuda_kernels::boosting::{Forest, Model, Scorer, Table};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::digest::{Digest, Domain, Entry};
use datafusion_cuda_kernels::vectors::Values;
use rand::prelude::*;

use crate::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_cpu("fuzz::digest_bytes", digest_bytes);
    suite.on_cpu("fuzz::model_text", model_text);
}

/// Tries damaged copies of `whole`, whose parts may be replaced by `odd` ones. Both outcomes must occur.
fn fuzz<T: Clone>(whole: &[T], odd: &[T], is_accepted: impl Fn(&[T]) -> bool) {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(20_000, |text| text.parse().unwrap());
    let (mut rng, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..rounds {
        let mut parts = whole.to_vec();
        for _ in 0..rng.random_range(1..4) {
            let [at, other] = [(); 2].map(|()| rng.random_range(0..parts.len()));
            match rng.random_range(0..8) {
                0 => drop(parts.remove(at)),
                1 => parts.insert(at, parts[other].clone()),
                2 => parts.swap(at, other),
                3 => parts[at] = parts[(at + 2) % parts.len()].clone(),
                _ => parts[at] = odd.choose(&mut rng).unwrap().clone(),
            }
        }
        accepted += usize::from(is_accepted(&parts));
    }
    assert!((1..rounds).contains(&accepted), "{accepted} were accepted");
}

fn digest_bytes(_: &Job) {
    let entry = |gap_count| Entry {
        count: 3,
        gap_count,
        gap_centre: 0.4,
    };
    let values = [-2.0, 0.0, 7.5f64].map(f64::to_bits);
    let digest = Digest::from_entries(Domain::Float, 10, &values, [5, 1, 0].map(entry)).unwrap();
    let bytes = digest.to_java_bytes(1.0).unwrap();
    let mut fields = vec![&bytes[..4]];
    fields.extend(bytes[4..28].chunks(8).chain([&bytes[28..32]]));
    fields.extend(bytes[32..].chunks(8));

    let large = [f64::INFINITY, f64::MAX, 9e18, 4e18, 1e9];
    let doubles = [f64::NAN, 0.0, 5e-324, 0.5, 1.0, 2.0].iter().chain(&large);
    let doubles = doubles.flat_map(|x| [x.to_be_bytes().to_vec(), (-x).to_be_bytes().to_vec()]);
    let integers = [0, 2, -1, i32::MAX].map(|count| count.to_be_bytes().to_vec());
    let odd: Vec<Vec<u8>> = doubles.chain(integers).collect();
    let odd: Vec<&[u8]> = odd.iter().map(Vec::as_slice).collect();
    fuzz(&fields, &odd, |fields| {
        let Ok(Some(read)) = Digest::from_java_bytes(&fields.concat()) else {
            return false;
        };
        // Too many rows to add is an error of its own.
        let merged = Digest::merge(vec![read.clone(), digest.clone()])
            .ok()
            .flatten();
        for digest in merged.iter().chain([&read]) {
            let mut words = Vec::new();
            digest.write_percentiles(&[0.0, 0.01, 0.3, 0.5, 0.999, 1.0], &mut words);
            let answers: &[f64] = bytemuck::cast_slice(&words);
            assert!(answers.is_sorted(), "{answers:?} from {fields:?}");
            assert!(answers.iter().all(|answer| answer.is_finite()));
            assert!((0.0..=1.0).contains(&digest.rank(&words[2..3])));
            digest.to_java_bytes(1.0).unwrap();
        }
        true
    });
}

fn model_text(job: &Job) {
    let is_separator = |letter| " =\n,".contains(letter);
    let split = include_str!("model-v4.txt").split_inclusive(is_separator);
    let words = split.map(|word| word.split_at(word.trim_end_matches(is_separator).len()));
    let words: Vec<&str> = words.flat_map(<[&str; 2]>::from).collect();
    let odd = "0 1 2 3 9 -1 -2 -9 255 0.5 nan inf -inf 1e308 2147483647 -2147483648 4294967295 \
               18446744073709551615 Tree= multiclass binary % %ff \u{feff} [ ] \" \n \r";
    let odd: Vec<&str> = odd.split(' ').collect();
    let column = [0.0, 1.0, 2.0, -1.0, 1e300, 4e9, f64::NAN, f64::NEG_INFINITY];
    fuzz(&words, &odd, |words| {
        let Ok(model) = Model::from_text(&words.concat()) else {
            return false;
        };
        let rows = Table::new(vec![vec![Values::F64(&column); model.features.len()]]);
        let outputs = model.outputs;
        let scores = Scorer::new(Arc::new(Forest::new(model))).predict(job, &rows);
        assert_eq!(scores.unwrap().len(), outputs * column.len());
        true
    });
}

//! The digest engine against sorted copies of its input.

use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::digest::{
    Collector, Digest, Domain, Finished, Frame, Output, Retention, Rows, Spec, State,
};
use datafusion_cuda_kernels::primitives::rows::Layout;
use datafusion_cuda_kernels::primitives::sort::{Segments, sort_segments};
use rand::prelude::*;

use crate::Suite;

const FRACTIONS: [f64; 9] = [0.0, 0.001, 0.01, 0.25, 0.5, 0.77, 0.99, 0.999, 1.0];

pub fn add(suite: &mut Suite) {
    suite.on_gpu("sort::segments_of_every_size", segments_of_every_size);
    suite.on_both("digest::small_groups_are_exact", small_groups_are_exact);
    suite.on_both("digest::weights_repeat_wide_rows", weights_repeat_wide_rows);
    suite.on_both(
        "digest::cut_groups_keep_the_bound",
        cut_groups_keep_the_bound,
    );
    suite.on_both(
        "digest::merges_keep_counts_and_means",
        merges_keep_counts_and_means,
    );
    suite.on_gpu("digest::both_devices_cut_alike", both_devices_cut_alike);
    suite.on_gpu(
        "digest::each_device_gets_its_share",
        each_device_gets_its_share,
    );
    suite.on_gpu("digest::rows_outgrow_the_device", rows_outgrow_the_device);
    suite.on_cpu("digest::steady_rows_stop_growing", steady_rows_stop_growing);
    suite.on_cpu("digest::frames_slide_and_grow", frames_slide_and_grow);
}

fn segments_of_every_size(job: &Job) {
    let (stream, mut rng) = (job.stream().unwrap(), StdRng::seed_from_u64(1));
    for (key_words, payload_words) in [(1, 0), (1, 1), (2, 1), (4, 1)] {
        let layout = Layout::new(key_words, payload_words);
        let mut offsets = vec![0u32];
        for len in (0..40).chain([479, 480, 481, 3_839, 3_840, 3_841, 7_680, 9_000, 70_001, 2]) {
            offsets.push(offsets[offsets.len() - 1] + len);
        }
        let len = offsets[offsets.len() - 1] as usize * layout.words();
        let word = |_| [0, u64::MAX, rng.random_range(0..9), rng.random()][rng.random_range(0..4)];
        let mut words: Vec<u64> = (0..len).map(word).collect();
        let rows = stream.upload(&words).unwrap();
        let segments = Segments::new(&stream, offsets.clone()).unwrap();
        sort_segments(&stream, layout, &rows, &segments).unwrap();
        for ends in offsets.windows(2) {
            layout.sort(
                &mut words[ends[0] as usize * layout.words()..ends[1] as usize * layout.words()],
            );
        }
        assert!(stream.download(&rows).unwrap() == words, "{layout:?}");
    }
}

fn spec(centroids: u32, output: Output) -> Spec {
    Spec {
        domain: Domain::Float,
        weighted: false,
        centroids,
        output,
    }
}

fn percentiles(centroids: u32) -> Spec {
    spec(centroids, Output::Percentiles(FRACTIONS.into()))
}

fn plain(values: &[f64]) -> Rows<'_> {
    Rows {
        values: bytemuck::cast_slice(values),
        weights: None,
    }
}

/// Splits the rows among three collectors.
fn collect(job: &Job, spec: &Spec, values: &[f64], ids: &[u32], groups: usize) -> Finished {
    let share = values.len().div_ceil(3);
    let fill = |(values, ids): (&[f64], &[u32])| {
        let mut collector = Collector::new(spec.clone(), job.clone(), groups > 1, 3);
        for (values, ids) in values.chunks(8_191).zip(ids.chunks(8_191)) {
            collector.push(plain(values), ids, groups).unwrap();
        }
        collector.seal().unwrap();
        collector
    };
    let mut all: Vec<_> = values
        .chunks(share)
        .zip(ids.chunks(share))
        .map(fill)
        .collect();
    all.remove(0).finish(all, groups).unwrap()
}

fn digest_of(finished: &Finished, group: usize) -> Digest {
    match State::parse(Domain::Float, finished.states.get(group)).unwrap() {
        State::Parts {
            rows: [],
            mut digests,
        } if digests.len() == 1 => digests.remove(0),
        _ => panic!("group {group} is not one digest"),
    }
}

/// The percentiles in a finished state of either kind.
fn answers(state: &[u64]) -> Vec<f64> {
    let mut words = Vec::new();
    match State::parse(Domain::Float, state).unwrap() {
        State::Empty => {}
        State::Answer(values) => words.extend(values),
        State::Parts { digests, .. } => digests[0].write_percentiles(&FRACTIONS, &mut words),
    }
    words.into_iter().map(f64::from_bits).collect()
}

fn sorted_groups(values: &[f64], ids: &[u32], groups: usize) -> Vec<Vec<f64>> {
    let mut all = vec![Vec::new(); groups];
    (values.iter().zip(ids)).for_each(|(&value, &id)| all[id as usize].push(value));
    all.iter_mut()
        .for_each(|group| group.sort_unstable_by(f64::total_cmp));
    all
}

fn exact(sorted: &[f64]) -> Vec<f64> {
    let at = |p: &f64| {
        let h = p * (sorted.len() - 1) as f64;
        let (low, high) = (sorted[h.floor() as usize], sorted[h.ceil() as usize]);
        low + (high - low) * h.fract()
    };
    FRACTIONS
        .iter()
        .filter(|_| !sorted.is_empty())
        .map(at)
        .collect()
}

fn assert_bound(sorted: &[f64], answers: &[f64], centroids: u32, what: &str) {
    let (n, c) = (sorted.len() as f64, f64::from(centroids));
    assert_eq!(
        (answers[0], answers[8]),
        (sorted[0], sorted[sorted.len() - 1]),
        "{what}"
    );
    assert!(answers.is_sorted(), "{what}: {answers:?}");
    for (p, answer) in FRACTIONS.iter().zip(answers) {
        let below = sorted.partition_point(|value| value < answer) as f64 / n;
        let upto = sorted.partition_point(|value| value <= answer) as f64 / n;
        let bound =
            1.5 * std::f64::consts::PI * (p * (1.0 - p)).sqrt() / c + 4.0 / (c * c) + 2.0 / n;
        assert!(
            below - p <= bound && p - upto <= bound,
            "{what}: {p} is at {below}..{upto}"
        );
    }
}

/// Group 0 gets half the rows, and the others ever fewer.
fn skewed_ids(rng: &mut StdRng, len: usize, groups: usize) -> Vec<u32> {
    let id = |_| (rng.random_range(-1.0..1.0f64).max(0.0).powi(3) * groups as f64) as u32;
    (0..len).map(id).collect()
}

fn shapes(len: usize) -> Vec<(&'static str, Vec<f64>)> {
    let mut rng = StdRng::seed_from_u64(2);
    let mut make =
        |shape: fn(f64, f64) -> f64| (0..len).map(|i| shape(i as f64, rng.random())).collect();
    vec![
        ("sorted", make(|i, _| i - 999.0)),
        ("pareto", make(|_, u| (1.0 - u).powf(-1.0 / 0.8))),
        ("scales", make(|_, u| 10f64.powf(200.0 * u - 100.0))),
        ("zeros", make(|_, u| (u - 0.99).max(0.0))),
        ("clusters", make(|i, u| (i * 7.0 % 60.0) * 1e6 + u * 1e-3)),
        ("infinite", make(|_, u| (u - 0.5) * 1.1 * f64::MAX * 2.0)),
    ]
}

fn small_groups_are_exact(job: &Job) {
    let mut rng = StdRng::seed_from_u64(3);
    for (len, groups) in [
        (1, 1),
        (9_000, 1),
        (20_000, 200),
        (60_000, 3_000),
        (120_000, 70_000),
    ] {
        let values: Vec<f64> = (0..len).map(|_| rng.random_range(-9.0..9.0)).collect();
        let ids = skewed_ids(&mut rng, len, groups);
        let finished = collect(job, &percentiles(10_000), &values, &ids, groups);
        for (group, sorted) in sorted_groups(&values, &ids, groups).iter().enumerate() {
            assert_eq!(
                answers(finished.states.get(group)),
                exact(sorted),
                "group {group} of {groups}"
            );
        }
    }
}

fn weights_repeat_wide_rows(job: &Job) {
    let mut rng = StdRng::seed_from_u64(4);
    let pairs: Vec<(i128, u64)> = (0..30_000)
        .map(|_| (rng.random_range(-200..200) << 90, rng.random_range(1..5)))
        .collect();
    let mut repeated: Vec<i128> = pairs
        .iter()
        .flat_map(|&(value, weight)| vec![value; weight as usize])
        .collect();
    repeated.sort_unstable();
    let middle = (repeated[(repeated.len() - 1) / 2] + repeated[repeated.len() / 2]) / 2;
    let (values, weights): (Vec<i128>, Vec<u64>) = pairs.into_iter().unzip();
    let rows = Rows {
        values: bytemuck::cast_slice(&values),
        weights: Some(&weights),
    };
    for output in [Output::Percentiles(vec![0.0, 0.5]), Output::Digest] {
        let spec = Spec {
            domain: Domain::Integer128,
            weighted: true,
            centroids: 500,
            output,
        };
        let mut collector = Collector::new(spec, job.clone(), false, 1);
        collector.push(rows, &[], 1).unwrap();
        let (states, mut words) = (collector.finish(vec![], 1).unwrap().states, Vec::new());
        match State::parse(Domain::Integer128, states.get(0)).unwrap() {
            State::Answer(values) => words.extend(values),
            State::Parts { digests, .. } => digests[0].write_percentiles(&[0.0, 0.5], &mut words),
            State::Empty => {}
        }
        assert_eq!(
            words,
            bytemuck::cast_slice::<i128, u64>(&[repeated[0], middle])
        );
    }
}

fn cut_groups_keep_the_bound(job: &Job) {
    // A small cap makes the GPU's rounds short, so that its digests are merged in levels too.
    let capped = Job::new(job.placement(), job.budget().with_limit(Some(4 << 20)));
    let mut rng = StdRng::seed_from_u64(5);
    for (name, values) in shapes(400_000) {
        for (groups, spec) in [
            (1, percentiles(10)),
            (5, percentiles(100)),
            (5, spec(20, Output::Digest)),
        ] {
            let ids = skewed_ids(&mut rng, values.len(), groups);
            let finished = collect(
                if groups > 1 { job } else { &capped },
                &spec,
                &values,
                &ids,
                groups,
            );
            for (group, sorted) in sorted_groups(&values, &ids, groups).iter().enumerate() {
                assert_bound(
                    sorted,
                    &answers(finished.states.get(group)),
                    spec.centroids,
                    name,
                );
            }
        }
    }
    assert_eq!(capped.stats().fallbacks, 0);
}

/// Short slices stand for rounds, so that a million rows make as many folds as a billion would.
fn steady_rows_stop_growing(job: &Job) {
    const ROWS: usize = 1_500_000;
    let mut rng = StdRng::seed_from_u64(8);
    let mut make = |shape: fn(f64, f64) -> f64| {
        let row = |i| shape(i as f64 / ROWS as f64, rng.random());
        (0..ROWS).map(row).collect()
    };
    let changing = [
        ("drifting", make(|t, u| t + u)),
        ("narrowing", make(|t, u| (u - 0.5) * (-30.0 * t).exp())),
        ("late spike", make(|t, u| if t < 0.3 { u } else { 0.77 })),
        ("few, late", make(|t, u| (u * t * 20.0).floor())),
    ];
    for (name, values) in shapes(ROWS).into_iter().chain(changing) {
        let mut sorted = values.clone();
        sorted.sort_unstable_by(f64::total_cmp);
        for spec in [percentiles(100), spec(25, Output::Digest)] {
            let start = || Collector::new(spec.clone(), job.clone(), false, 1);
            let (mut whole, mut sizes) = (start(), Vec::new());
            for slice in values.chunks(2_500) {
                let mut round = start();
                round.push(plain(slice), &[], 1).unwrap();
                let states = round.into_states(1).unwrap();
                whole.resume([(0, states.get(0))].into_iter(), 1).unwrap();
                sizes.push(whole.size());
            }
            let answers = answers(whole.finish(vec![], 1).unwrap().states.get(0));
            assert_bound(&sorted, &answers, spec.centroids, name);
            match name {
                "few, late" => assert_eq!(answers, exact(&sorted)),
                "pareto" | "zeros" | "clusters" => {
                    let [early, all] = [100, sizes.len()].map(|end| sizes[..end].iter().max());
                    assert!(*all.unwrap() < early.unwrap() * 5 / 4, "{name}: {all:?}");
                }
                _ => {}
            }
        }
    }
}

/// The digests of 300 slices of the values, merged to 2 groups.
fn roll_up(job: &Job, values: &[f64]) -> Finished {
    let spec = spec(100, Output::Digest);
    let ids: Vec<u32> = (0..values.len())
        .map(|i| (i * 300 / values.len()) as u32)
        .collect();
    let parts = collect(job, &spec, values, &ids, 300);
    let mut collector = Collector::new(spec, job.clone(), true, 1);
    for part in 0..300 {
        collector
            .push_digests(vec![(u32::from(part >= 298), digest_of(&parts, part))], 2)
            .unwrap();
    }
    collector.finish(vec![], 2).unwrap()
}

fn merges_keep_counts_and_means(job: &Job) {
    for (name, values) in shapes(150_000) {
        let finished = roll_up(job, &values);
        let ids: Vec<u32> = (0..150_000).map(|i| u32::from(i >= 149_000)).collect();
        for (group, sorted) in sorted_groups(&values, &ids, 2).iter().enumerate() {
            let digest = digest_of(&finished, group);
            assert_eq!(digest.count(), sorted.len() as u64);
            // One more cut at C than a digest of the rows has had.
            assert_bound(sorted, &answers(finished.states.get(group)), 60, name);
            if ["sorted", "pareto"].contains(&name) {
                let kept = &sorted[sorted.len() / 10..sorted.len() / 10 * 9];
                let mean = kept.iter().sum::<f64>() / kept.len() as f64;
                assert!(
                    (digest.trimmed_mean(0.1, 0.9) / mean - 1.0).abs() < 0.01,
                    "{name}"
                );
            }
        }
    }
}

fn both_devices_cut_alike(job: &Job) {
    for (name, values) in shapes(150_000) {
        let [gpu, cpu] = [job, &Job::on(Placement::Cpu)].map(|job| roll_up(job, &values).states);
        assert!(gpu.words == cpu.words, "{name}");
    }
}

fn each_device_gets_its_share(job: &Job) {
    let capped = Job::new(job.placement(), job.budget().with_limit(Some(16 << 20)));
    let values = shapes(900_000).remove(1).1;
    let ids: Vec<u32> = (0..900_000)
        .map(|i| if i % 10 > 0 { 0 } else { 1 + i / 10 % 99 })
        .collect();
    let finished = collect(&capped, &percentiles(500), &values, &ids, 100);
    assert_eq!((finished.groups_on_cpu, finished.groups_on_gpu), (1, 99));
    let finished = collect(job, &percentiles(500), &values, &ids, 100);
    assert_eq!((finished.groups_on_cpu, finished.groups_on_gpu), (0, 100));
}

fn rows_outgrow_the_device(job: &Job) {
    let values = shapes(300_000).remove(1).1;
    let ids: Vec<u32> = (0..300_000).map(|i| i % 5_000).collect();
    let roomy = collect(job, &percentiles(500), &values, &ids, 5_000).states;
    for limit in [0, 200_000, 2_000_000, 4_000_000, 6_000_000] {
        let capped = Job::new(job.placement(), job.budget().with_limit(Some(limit)));
        assert!(
            collect(&capped, &percentiles(500), &values, &ids, 5_000)
                .states
                .words
                == roomy.words
        );
        assert!(limit > 2_000_000 || capped.stats().fallbacks > 0);
    }
}

fn frames_slide_and_grow(_: &Job) {
    let values: Vec<f64> = shapes(30_000)
        .remove(1)
        .1
        .iter()
        .map(|x| (x * 300.0).round())
        .collect();
    let mut sliding = Frame::new(percentiles(10), Retention::All);
    let mut growing = Frame::new(percentiles(10), Retention::Recent);
    for (step, batch) in values.chunks(100).enumerate() {
        sliding.insert(plain(batch)).unwrap();
        growing.insert(plain(batch)).unwrap();
        let (start, end) = (step.saturating_sub(9) * 100, (step + 1) * 100);
        sliding.remove(plain(&values[start.saturating_sub(100)..start]));
        let sorted = |start| sorted_groups(&values[start..end], &vec![0; end], 1).remove(0);
        assert_eq!(
            answers(sliding.result().unwrap().get(0)),
            exact(&sorted(start))
        );
        assert_bound(
            &sorted(0),
            &answers(growing.result().unwrap().get(0)),
            10,
            "growing",
        );
    }
    assert!(growing.size() < 200_000, "{}", growing.size());
}

//! The recall of the cluster scan, with and without filters.

use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::Algorithm;

use super::{Indexed, bitmap, dense, request, surface, table};
use crate::Suite;
use crate::neighbors::{PLAIN, generate};

pub fn add(suite: &mut Suite) {
    suite.on_both("index::recall_is_met", recall_is_met);
    suite.on_both("index::recall_under_filters", recall_under_filters);
    suite.on_both(
        "index::copies_do_not_flatter_the_recall",
        copies_do_not_flatter_the_recall,
    );
    suite.on_both("index::outliers_find_themselves", outliers_find_themselves);
    suite.on_cpu(
        "index::many_rows_under_l1_are_walked",
        many_rows_under_l1_are_walked,
    );
}

fn recall_is_met(job: &Job) {
    let (dim, plain) = (24, surface(5, 12_000, 24));
    let unequal = Vec::from_iter(
        (plain.iter().enumerate())
            .map(|(index, value)| value * 1.1f64.powi((index / dim % 50) as i32)),
    );
    let (alike, unlike) = (surface(6, 600, dim), generate(7, 600, dim, PLAIN));
    for (values, metric, k, wanted) in [
        (&plain, Metric::L2, 10, 0.95),
        (&plain, Metric::Cosine, 100, 0.9),
        (&unequal, Metric::Dot, 10, 0.99),
    ] {
        let indexed = Indexed::new(job, table(values.clone(), dim), metric, Algorithm::Auto);
        let request = request(metric, k, wanted, Algorithm::Ivf);
        let few = indexed.recall_of_few(job, &alike, &request, None);
        assert!((wanted - 0.01..1.0).contains(&few), "{metric}: {few}");
        for queries in [&alike, &unlike] {
            let (reached, found) = indexed.recall(job, &dense(queries, dim), &request, None);
            let estimate = found.report.estimated_recall();
            assert!(
                reached >= wanted - 0.01 && reached < 1.0 && (reached - estimate).abs() < 0.025,
                "{metric}: {reached}, estimated at {estimate}"
            );
            assert_eq!(
                found,
                indexed.search(job, &dense(queries, dim), &request, None)
            );
        }
    }
}

/// Each row's ten nearest are its own copies, which the first list holds.
fn copies_do_not_flatter_the_recall(job: &Job) {
    let (dim, distinct) = (16, generate(1, 2000, 16, PLAIN));
    let values = table(distinct.repeat(12), dim);
    let indexed = Indexed::new(job, values, Metric::L2, Algorithm::Auto);
    let request = request(Metric::L2, 10, 0.95, Algorithm::Ivf);
    let reached = indexed.recall_of_few(job, &generate(2, 400, dim, PLAIN), &request, None);
    assert!(reached >= 0.93, "{reached}");
}

/// One value of each is too large for a half.
fn outliers_find_themselves(job: &Job) {
    let (dim, mut values) = (8, generate(3, 20_000, 8, PLAIN));
    values
        .iter_mut()
        .step_by(100 * dim)
        .for_each(|value| *value = 1e7);
    let outliers = Vec::from_iter(values.chunks(dim).step_by(100).flatten().copied());
    let indexed = Indexed::new(job, table(values, dim), Metric::L2, Algorithm::Auto);
    let request = request(Metric::L2, 1, 0.95, Algorithm::Ivf);
    assert_eq!(indexed.recall_of_few(job, &outliers, &request, None), 1.0);
}

/// On rows without structure clusters are of little use, so `auto` takes the graph where there is one.
fn many_rows_under_l1_are_walked(job: &Job) {
    let keeps = |metric, rows| Algorithm::Auto.for_keeping(metric, rows);
    assert_eq!(keeps(Metric::L1, 1000), Algorithm::Auto);
    assert_eq!(keeps(Metric::L2, 1_000_000), Algorithm::Auto);
    let (dim, algorithm) = (16, keeps(Metric::L1, 1_000_000));
    let indexed = Indexed::new(
        job,
        table(generate(4, 30_000, dim, PLAIN), dim),
        Metric::L1,
        algorithm,
    );
    let (queries, request) = (
        generate(5, 200, dim, PLAIN),
        request(Metric::L1, 10, 0.95, Algorithm::Auto),
    );
    let (reached, found) = indexed.recall(job, &dense(&queries, dim), &request, None);
    assert!(
        reached >= 0.94 && found.report.by_walk > 0,
        "{reached}, {:?}",
        found.report
    );
}

fn recall_under_filters(job: &Job) {
    let (dim, rows) = (24, 12_000);
    let values = surface(8, rows, dim);
    let indexed = Indexed::new(job, table(values.clone(), dim), Metric::L2, Algorithm::Auto);
    // The queries lie where the first value is high.
    let queries = Vec::from_iter(
        surface(9, 4000, dim)
            .chunks(dim)
            .filter(|query| query[0] > 0.9)
            .take(400)
            .flatten()
            .copied(),
    );
    let filters = [
        bitmap(rows, |row| row % 2 == 0),
        bitmap(rows, |row| row % 100 == 0),
        bitmap(rows, |row| row % 97 != 0),
        bitmap(rows, |row| values[row * dim] < 0.5),
    ];
    for (number, filter) in filters.iter().enumerate() {
        let request = request(Metric::L2, 10, 0.95, Algorithm::Ivf);
        let all = indexed
            .recall(job, &dense(&queries, dim), &request, Some(filter))
            .0;
        let few = indexed.recall_of_few(job, &queries, &request, Some(filter));
        assert!(
            all >= 0.94 && few >= 0.94,
            "filter {number}: {all} and {few}"
        );
    }
}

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

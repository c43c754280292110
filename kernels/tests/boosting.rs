//! Boosted trees against a search over the rows themselves, and the two devices against each other.

use std::sync::Arc;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::boosting::{
    Feature, Forest, Form, Model, Options, Rule, Scorer, Table, Training, train,
};
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::vectors::Values;
use rand::prelude::*;

use crate::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_both(
        "boosting::splits_are_the_best_there_are",
        splits_are_the_best_there_are,
    );
    suite.on_both(
        "boosting::a_model_depends_on_the_rows_alone",
        a_model_depends_on_the_rows_alone,
    );
    suite.on_both(
        "boosting::large_sums_do_not_overflow",
        large_sums_do_not_overflow,
    );
    suite.on_both("boosting::a_stored_model_opens", a_stored_model_opens);
    suite.on_gpu("boosting::many_fits_hold_nothing", many_fits_hold_nothing);
    suite.on_cpu("boosting::damaged_text_is_refused", damaged_text_is_refused);
    suite.on_cpu("boosting::training_is_cancelled", training_is_cancelled);
}

/// Columns of features, the last of which has 40 categories, and of targets.
#[derive(Clone)]
struct Data {
    features: Vec<Vec<f64>>,
    targets: Vec<Vec<f64>>,
}

fn table(columns: &[Vec<f64>]) -> Table<'_> {
    let batch = |start: usize| {
        columns
            .iter()
            .map(|column| Values::F64(&column[start..column.len().min(start + 999)]))
            .collect()
    };
    Table::new((0..columns[0].len()).step_by(999).map(batch).collect())
}

impl Data {
    /// Features take `levels` values, and one in ten of the second is missing.
    fn new(rows: usize, features: usize, levels: u32, label: fn(f64) -> f64) -> Self {
        let mut rng = StdRng::seed_from_u64(rows as u64);
        let mut column = |levels| {
            (0..rows)
                .map(|_| f64::from(rng.random_range(0..levels)))
                .collect()
        };
        let mut features: Vec<Vec<f64>> = (1..=features)
            .map(|index| column(if index == features { 40 } else { levels }))
            .collect();
        features[1]
            .iter_mut()
            .step_by(10)
            .for_each(|value| *value = f64::NAN);
        let signal = |row: usize| {
            let (x, y) = (
                features[0][row] / f64::from(levels),
                features[1][row].min(f64::from(levels)) / f64::from(levels),
            );
            label(
                (6.0 * x).sin()
                    + x * y
                    + features[features.len() - 1][row] % 3.0
                    + rng.random::<f64>(),
            )
        };
        Self {
            targets: vec![(0..rows).map(signal).collect()],
            features,
        }
    }

    fn try_train(
        &self,
        job: &Job,
        options: &Options,
        has_categories: bool,
    ) -> Result<Model, Error> {
        let feature = |index: usize| Feature {
            name: format!("x {index}"),
            categories: (has_categories && index + 1 == self.features.len())
                .then(|| (0..40).map(|code| code.to_string()).collect()),
            range: None,
        };
        let features = (0..self.features.len()).map(feature).collect();
        train(
            job,
            Training {
                options,
                features,
                values: &table(&self.features),
                targets: &table(&self.targets),
            },
        )
    }

    fn text(&self, job: &Job, options: &Options) -> String {
        self.try_train(job, options, options.max_bin > 40)
            .unwrap()
            .to_text(options)
    }

    fn predict(&self, job: &Job, text: &str) -> Vec<f64> {
        let forest = Arc::new(Forest::new(Model::from_text(text).unwrap()));
        Scorer::new(forest)
            .predict(job, &table(&self.features))
            .unwrap()
    }

    fn shuffled(mut self) -> Self {
        let columns = self.features.iter_mut().chain(&mut self.targets);
        columns.for_each(|column| column.shuffle(&mut StdRng::seed_from_u64(9)));
        self
    }
}

fn options(text: &str) -> Options {
    Options::parse(text.split(' ').filter_map(|pair| pair.split_once('='))).unwrap()
}

/// Checks one tree's every node against all the splits of its rows.
fn splits_are_the_best_there_are(job: &Job) {
    let data = Data::new(3_000, 4, 12, |signal| signal);
    let (labels, options) = (
        &data.targets[0],
        options("num_iterations=1 learning_rate=1 max_depth=4"),
    );
    let model = data.try_train(job, &options, false).unwrap();
    let (tree, predictions) = (&model.trees[0], data.predict(job, &model.to_text(&options)));
    let mean =
        |rows: &[usize]| rows.iter().map(|&row| labels[row]).sum::<f64>() / rows.len() as f64;
    let error = |rows: &[usize], mean: f64| {
        rows.iter()
            .map(|&row| (labels[row] - mean).powi(2))
            .sum::<f64>()
    };
    let divide =
        |rows: &[usize], feature: usize, threshold: f64, missing_left: bool| -> [Vec<usize>; 2] {
            let values = &data.features[feature];
            let sides: (Vec<_>, _) = rows.iter().partition(|&&row| {
                values[row] <= threshold || missing_left && values[row].is_nan()
            });
            sides.into()
        };
    let cost = |sides: &[Vec<usize>; 2]| {
        sides
            .iter()
            .map(|side| error(side, mean(side)))
            .sum::<f64>()
    };
    let mut open = vec![(tree.root(), (0..3_000).collect::<Vec<usize>>())];
    while let Some((node, rows)) = open.pop() {
        let Ok(split) = usize::try_from(node).map(|node| &tree.splits[node]) else {
            assert_eq!(tree.leaves[!node as usize].count, rows.len() as u64);
            assert!((predictions[rows[0]] - mean(&rows)).abs() < 1e-5);
            assert!(
                rows.iter()
                    .all(|&row| predictions[row] == predictions[rows[0]])
            );
            continue;
        };
        let Rule::Threshold {
            value,
            missing_left,
            ..
        } = split.rule
        else {
            panic!("no feature has categories")
        };
        let sides = divide(&rows, split.feature, value, missing_left);
        let all = (0..4 * 80)
            .map(|index| divide(&rows, index % 4, (index / 8) as f64, index / 4 % 2 == 1));
        let least = all
            .filter(|sides| sides.iter().all(|side| side.len() >= 20))
            .map(|sides| cost(&sides))
            .fold(f64::MAX, f64::min);
        assert!(
            cost(&sides) <= least + 1e-4,
            "{} is not {least}",
            cost(&sides)
        );
        assert!((split.gain - (error(&rows, mean(&rows)) - least)).abs() < 1e-2);
        open.extend(split.children.into_iter().zip(sides));
    }
    assert_eq!(tree.walk().last().unwrap().1, 4, "the depth");
}

/// Whatever the device, the order of the rows or the form of the histograms.
fn a_model_depends_on_the_rows_alone(job: &Job) {
    type Label = fn(f64) -> f64;
    let cases: [(usize, usize, &str, Label); _] = [
        (20_000, 5, "num_iterations=34 max_depth=3", |signal| signal),
        (
            9_000,
            35,
            "num_iterations=3 max_bin=16 lambda_l2=2",
            |signal| signal.powi(9),
        ),
        (
            9_000,
            3,
            "objective=binary num_iterations=5 max_bin=64",
            |signal| f64::from(signal > 2.0),
        ),
        (
            5_000,
            3,
            "objective=multiclass num_class=3 num_iterations=3 max_depth=1",
            |signal| signal.abs().min(2.0).floor(),
        ),
        (
            9_001,
            3,
            "num_iterations=1 max_depth=16 min_data_in_leaf=1",
            |signal| signal,
        ),
        (300, 3, "num_iterations=2", |_| 7.0),
    ];
    let cpu = Job::on(Placement::Cpu);
    for (rows, features, text, label) in cases {
        for is_weighted in [false, true] {
            let (mut data, options) = (Data::new(rows, features, 1_000, label), options(text));
            data.targets.extend(is_weighted.then(|| {
                data.features[0]
                    .iter()
                    .map(|value| 0.5 + value % 3.0)
                    .collect()
            }));
            let expected = data.text(&cpu, &options);
            assert!(
                data.predict(job, &expected) == data.predict(&cpu, &expected),
                "{text}"
            );
            for form in [Form::Auto, Form::General, Form::TwoPasses] {
                assert!(
                    data.clone().shuffled().text(
                        job,
                        &Options {
                            form,
                            ..options.clone()
                        }
                    ) == expected,
                    "{text} {form:?}"
                );
            }
        }
    }
}

fn many_fits_hold_nothing(job: &Job) {
    let data = Data::new(200, 3, 50, |signal| signal);
    let options = options("num_iterations=1 max_depth=2");
    let first = (data.text(job, &options), job.budget().peak());
    for _ in 1..1_000 {
        assert!((data.text(job, &options), job.budget().peak()) == first);
        assert_eq!(job.budget().used(), 0);
    }
}

/// Millions of the largest gradients fall in one bin, and the bins come from a sample.
fn large_sums_do_not_overflow(job: &Job) {
    let rows = 3_000_000;
    let sides: Vec<f64> = (0..rows).map(|row| f64::from(row >= rows / 2)).collect();
    let data = Data {
        targets: vec![sides.iter().map(|side| 3.99 * side).collect()],
        features: vec![sides],
    };
    let text = data.text(job, &options("num_iterations=1 learning_rate=1 max_bin=2"));
    let predictions = data.predict(job, &text);
    assert!(
        predictions
            .iter()
            .zip(&data.targets[0])
            .all(|(prediction, label)| (prediction - label).abs() < 1e-5)
    );
}

/// The file must never change. The predictions are LightGBM's.
fn a_stored_model_opens(job: &Job) {
    let text = include_str!("model-v4.txt");
    let features = Model::from_text(text).unwrap().features;
    assert_eq!(features[0].name, "x y");
    assert_eq!(
        features[1].categories.as_deref().unwrap(),
        ["green", "red", "blue"]
    );
    let data = Data {
        features: vec![vec![1.0, 5.0, f64::NAN, 0.0], vec![0.0, 1.0, 2.0, 2.0]],
        targets: vec![],
    };
    let expected = [
        0.5703297259850917,
        0.7650764440102634,
        0.7130237585980932,
        0.5703297259850917,
    ];
    assert!(
        data.predict(job, text)
            .iter()
            .zip(expected)
            .all(|(found, expected)| (found - expected).abs() < 1e-12)
    );
}

/// Any one number changed, or the text cut anywhere, gives an error or a model that can be scored.
fn damaged_text_is_refused(job: &Job) {
    let data = Data::new(400, 3, 9, |signal| signal);
    let text = data.text(job, &options("num_iterations=1 max_depth=2"));
    let end = text.find("end of trees").unwrap();
    assert!((0..end).all(|len| Model::from_text(&text[..len]).is_err()));
    let mut refused = 0;
    for (at, _) in text[..end].match_indices(|letter: char| letter.is_ascii_digit()) {
        for number in ["0", "1", "-3", "4000000000", "18446744073709551615"] {
            let damaged = format!("{}{number}{}", &text[..at], &text[at + 1..]);
            match Model::from_text(&damaged) {
                Ok(_) => assert_eq!(data.predict(job, &damaged).len(), 400),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 100);
}

fn training_is_cancelled(job: &Job) {
    let (data, options) = (
        Data::new(20_000, 3, 100, |signal| signal),
        options("num_iterations=100000"),
    );
    std::thread::scope(|scope| {
        let training = scope.spawn(|| data.try_train(job, &options, true));
        std::thread::sleep(std::time::Duration::from_millis(50));
        job.cancel();
        assert!(matches!(training.join().unwrap(), Err(Error::Cancelled)));
    });
}

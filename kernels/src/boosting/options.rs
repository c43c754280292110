//! The options of training, by LightGBM's names and with its defaults.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{Link, Objective};
use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    pub objective: Objective,
    pub num_class: usize,
    pub num_iterations: usize,
    pub learning_rate: f64,
    pub max_bin: usize,
    pub max_depth: usize,
    pub lambda_l2: f64,
    pub min_data_in_leaf: usize,
    pub min_sum_hessian_in_leaf: f64,
    pub seed: u64,
    pub form: Form,
}

/// How histograms are built. It changes the speed, never the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Form {
    /// Without hessians when they are all equal.
    #[default]
    Auto,
    /// With hessians.
    General,
    /// With hessians in a pass of their own, as on cards with little shared memory.
    TwoPasses,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            objective: Objective::Regression,
            num_class: 1,
            num_iterations: 100,
            learning_rate: 0.1,
            max_bin: 255,
            max_depth: 6,
            lambda_l2: 0.0,
            min_data_in_leaf: 20,
            min_sum_hessian_in_leaf: 1e-3,
            seed: 0,
            form: Form::Auto,
        }
    }
}

impl Options {
    /// The defaults, changed by each name and the text of its value.
    pub fn parse<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut options = Self::default();
        for (name, text) in pairs {
            options.set(name, text)?;
        }
        match (
            options.objective.link() == Link::Softmax,
            options.num_class > 1,
        ) {
            (true, false) => Err(Error::Invalid(
                "the objective 'multiclass' needs num_class, of at least 2".into(),
            )),
            (false, true) => Err(Error::Invalid(
                "num_class needs the objective 'multiclass'".into(),
            )),
            _ => Ok(options),
        }
    }

    /// The name and value of each option.
    pub fn entries(&self) -> [(&'static str, &dyn Display); 9] {
        [
            ("num_class", &self.num_class),
            ("num_iterations", &self.num_iterations),
            ("learning_rate", &self.learning_rate),
            ("max_bin", &self.max_bin),
            ("max_depth", &self.max_depth),
            ("lambda_l2", &self.lambda_l2),
            ("min_data_in_leaf", &self.min_data_in_leaf),
            ("min_sum_hessian_in_leaf", &self.min_sum_hessian_in_leaf),
            ("seed", &self.seed),
        ]
    }

    /// How many categories of a feature are told apart. Rarer ones count as missing.
    pub fn most_categories(&self) -> usize {
        self.value_bins()
    }

    /// The bins of a feature, less the one for missing values.
    pub(super) fn value_bins(&self) -> usize {
        (self.max_bin - 1).max(2)
    }

    fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let refuse = |allowed: String| {
            Error::Invalid(format!(
                "the option {name} must be {allowed}, but is '{text}'"
            ))
        };
        let whole = |range: RangeInclusive<usize>| {
            let value = text.parse().ok().filter(|value| range.contains(value));
            value.ok_or_else(|| {
                refuse(format!(
                    "a whole number from {} to {}",
                    range.start(),
                    range.end()
                ))
            })
        };
        let number = |is_allowed: fn(&f64) -> bool, allowed: &str| {
            text.parse()
                .ok()
                .filter(is_allowed)
                .ok_or_else(|| refuse(allowed.into()))
        };
        let amount = || {
            number(
                |value| (0.0..f64::INFINITY).contains(value),
                "a number from 0 up",
            )
        };
        match name {
            "objective" => {
                let mut all = Objective::ALL.into_iter();
                let names = Objective::ALL.map(|objective| format!("'{}'", objective.name()));
                let [others @ .., last] = &names;
                self.objective = (all.find(|objective| objective.name() == text))
                    .ok_or_else(|| refuse(format!("{} or {last}", others.join(", "))))?;
            }
            "num_class" => self.num_class = whole(1..=1_000)?,
            "num_iterations" => self.num_iterations = whole(1..=100_000)?,
            "learning_rate" => {
                self.learning_rate =
                    number(|rate| *rate > 0.0 && *rate <= 1.0, "above 0 and at most 1")?
            }
            "max_bin" => self.max_bin = whole(2..=256)?,
            "max_depth" => self.max_depth = whole(1..=16)?,
            "lambda_l2" => self.lambda_l2 = amount()?,
            "min_data_in_leaf" => self.min_data_in_leaf = whole(0..=i32::MAX as usize)?,
            "min_sum_hessian_in_leaf" => self.min_sum_hessian_in_leaf = amount()?,
            "seed" => self.seed = whole(0..=i32::MAX as usize)? as u64,
            _ => {
                let known = self.entries().map(|entry| entry.0).join(", ");
                return Err(Error::Invalid(format!(
                    "there is no option {name}: the options are objective, {known}"
                )));
            }
        }
        Ok(())
    }
}

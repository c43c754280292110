//! A model as LightGBM's text.

use std::fmt::{Debug, Write};

use percent_encoding::percent_decode_str;
use rayon::prelude::*;

use super::{Feature, Link, Model, Options, Rule, Tree};

/// The text splits names on spaces and lines, and LightGBM refuses JSON's punctuation in them.
/// Those characters are written as in a URL.
fn escape(name: &str) -> String {
    let escape = |letter: char| match letter.is_ascii_control() || " %=,:\"[]{}".contains(letter) {
        true => format!("%{:02X}", letter as u8),
        false => letter.into(),
    };
    name.chars().map(escape).collect()
}

/// A name that [`escape`] cannot have written is LightGBM's own, such as `%fat`.
pub(super) fn unescape(name: String) -> String {
    let restored = percent_decode_str(&name).decode_utf8_lossy().into_owned();
    if escape(&restored) == name {
        restored
    } else {
        name
    }
}

fn describe(feature: &Feature) -> String {
    match (&feature.categories, feature.range) {
        (Some(categories), _) => {
            (0..categories.len()).fold("-1".into(), |text, code| format!("{text}:{code}"))
        }
        (None, Some((least, greatest))) => format!("[{least:?}:{greatest:?}]"),
        (None, None) => "none".into(),
    }
}

impl Model {
    /// The text of a model that was trained with `options`.
    pub fn to_text(&self, options: &Options) -> String {
        let (name, outputs) = (options.objective.name(), self.outputs);
        let objective = match self.link {
            Link::Identity | Link::Exp => name.into(),
            Link::Sigmoid(slope) => format!("{name} sigmoid:{slope}"),
            Link::Softmax => format!("{name} num_class:{outputs}"),
        };
        let each = |describe: fn(&Feature) -> String| {
            self.features
                .iter()
                .map(describe)
                .collect::<Vec<_>>()
                .join(" ")
        };
        let header = format!(
            "tree\nversion=v4\nnum_class={outputs}\nnum_tree_per_iteration={outputs}\nlabel_index=0\n\
             max_feature_idx={}\nobjective={objective}\nfeature_names={}\nfeature_infos={}\n\n",
            self.features.len() - 1,
            each(|feature| escape(&feature.name)),
            each(describe),
        );
        let categorical = || {
            self.features
                .iter()
                .enumerate()
                .filter_map(|(index, feature)| Some((index, feature.categories.as_ref()?)))
        };
        let indices: Vec<_> = categorical().map(|(index, _)| index.to_string()).collect();
        let lists =
            serde_json::Value::from_iter(categorical().map(|(_, categories)| categories.clone()));
        let footer = format!(
            "end of trees\n\nparameters:\n[objective: {name}]\n{}[categorical_feature: {}]\n\nend of parameters\n\n\
             pandas_categorical:{lists}\n",
            options
                .entries()
                .map(|(name, value)| format!("[{name}: {value}]\n"))
                .concat(),
            indices.join(","),
        );
        let mut parts = vec![header];
        parts.par_extend(
            self.trees
                .par_iter()
                .enumerate()
                .map(|(index, tree)| tree_text(index, tree)),
        );
        parts.push(footer);
        parts.concat()
    }
}

fn tree_text(index: usize, tree: &Tree) -> String {
    let (mut boundaries, mut words) = (vec![0], Vec::new());
    let (mut thresholds, mut kinds) = (Vec::new(), Vec::new());
    for split in &tree.splits {
        let (threshold, kind) = match &split.rule {
            Rule::Threshold {
                value,
                missing,
                missing_left,
            } => (*value, (*missing as u8) << 2 | u8::from(*missing_left) << 1),
            Rule::Categories(set) => {
                words.extend_from_slice(set);
                boundaries.push(words.len());
                ((boundaries.len() - 2) as f64, 1)
            }
        };
        thresholds.push(threshold);
        kinds.push(kind);
    }
    let (splits, leaves) = (|| tree.splits.iter(), || tree.leaves.iter());
    let mut text = format!(
        "Tree={index}\nnum_leaves={}\nnum_cat={}\n",
        tree.leaves.len(),
        boundaries.len() - 1
    );
    line(
        &mut text,
        "split_feature",
        splits().map(|split| split.feature),
    );
    line(
        &mut text,
        "split_gain",
        splits().map(|split| split.gain as f32),
    );
    line(&mut text, "threshold", thresholds);
    line(&mut text, "decision_type", kinds);
    line(
        &mut text,
        "left_child",
        splits().map(|split| split.children[0]),
    );
    line(
        &mut text,
        "right_child",
        splits().map(|split| split.children[1]),
    );
    line(&mut text, "leaf_value", leaves().map(|leaf| leaf.value));
    line(
        &mut text,
        "leaf_weight",
        leaves().map(|leaf| leaf.weight as f32),
    );
    line(&mut text, "leaf_count", leaves().map(|leaf| leaf.count));
    line(
        &mut text,
        "internal_value",
        splits().map(|split| split.summary.value as f32),
    );
    line(
        &mut text,
        "internal_weight",
        splits().map(|split| split.summary.weight as f32),
    );
    line(
        &mut text,
        "internal_count",
        splits().map(|split| split.summary.count),
    );
    if !words.is_empty() {
        line(&mut text, "cat_boundaries", boundaries);
        line(&mut text, "cat_threshold", words);
    }
    text + &format!("is_linear=0\nshrinkage={:?}\n\n\n", tree.shrinkage)
}

/// `Debug` writes a float in the fewest digits that read back the same.
fn line(text: &mut String, key: &str, values: impl IntoIterator<Item = impl Debug>) {
    text.extend([key, "="]);
    for (index, value) in values.into_iter().enumerate() {
        write!(text, "{}{value:?}", if index > 0 { " " } else { "" })
            .expect("a string takes any text");
    }
    text.push('\n');
}

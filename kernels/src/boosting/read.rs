//! A model from LightGBM's text. Nothing is allocated for a size that the text merely claims.

use std::collections::HashMap;
use std::str::FromStr;

use rayon::prelude::*;
use serde_json::Value;

use super::model::Missing;
use super::write::unescape;
use super::{Feature, Link, Model, Rule, Split, Summary, Tree};
use crate::{Error, Result};

/// The `key=value` lines of the header or of one tree.
struct Section<'a>(HashMap<&'a str, &'a str>);

impl Model {
    pub fn from_text(text: &str) -> Result<Self> {
        let (mut sections, mut lines, mut is_whole) =
            (vec![Section(HashMap::new())], text.lines(), false);
        for line in lines.by_ref() {
            if line == "end of trees" {
                is_whole = true;
                break;
            } else if line.starts_with("Tree=") {
                sections.push(Section(HashMap::new()));
            }
            let (key, value) = line.split_once('=').unwrap_or((line, ""));
            let last = sections.len() - 1;
            sections[last].0.insert(key, value);
        }
        let header = &sections[0];
        if !header.0.contains_key("max_feature_idx") {
            return Err(Error::Invalid(
                "the model is not in LightGBM's text format".into(),
            ));
        } else if !is_whole {
            return Err(malformed("it is cut short before 'end of trees'"));
        }
        let features = read_features(header, &lines.collect::<Vec<_>>())?;
        let outputs: usize = header
            .one("num_tree_per_iteration")
            .or_else(|_| header.one("num_class"))?;
        let count = sections.len() - 1;
        if count == 0 || !count.is_multiple_of(outputs) {
            return Err(malformed(&format!(
                "it has {count} trees for {outputs} classes"
            )));
        }
        let read = |(index, section)| {
            read_tree(section, features.len())
                .map_err(|error| Error::Invalid(format!("{error}, in tree {index}")))
        };
        Ok(Self {
            trees: sections[1..]
                .par_iter()
                .enumerate()
                .map(read)
                .collect::<Result<_>>()?,
            link: read_link(header.0.get("objective").unwrap_or(&"custom"))?,
            is_average: header.0.contains_key("average_output"),
            features,
            outputs,
        })
    }
}

impl Section<'_> {
    fn one<T: FromStr>(&self, key: &str) -> Result<T> {
        Ok(self.list(key, 1)?.remove(0))
    }

    fn list<T: FromStr>(&self, key: &str, len: usize) -> Result<Vec<T>> {
        let words = self.0.get(key).unwrap_or(&"").split_ascii_whitespace();
        let parse = |word: &str| {
            word.parse()
                .map_err(|_| malformed(&format!("{key} holds '{word}'")))
        };
        let values: Vec<T> = words.map(parse).collect::<Result<_>>()?;
        match values.len() == len {
            true => Ok(values),
            false => Err(malformed(&format!(
                "{key} has {} values instead of {len}",
                values.len()
            ))),
        }
    }

    /// A list that prediction does not need. Zeros stand in if it is absent.
    fn optional<T: FromStr + Default + Clone>(&self, key: &str, len: usize) -> Result<Vec<T>> {
        match self.0.get(key) {
            None | Some(&"") => Ok(vec![T::default(); len]),
            Some(_) => self.list(key, len),
        }
    }

    fn summaries(&self, kind: &str, values: Vec<f64>) -> Result<Vec<Summary>> {
        let weights = self.optional(&format!("{kind}_weight"), values.len())?;
        let counts = self.optional(&format!("{kind}_count"), values.len())?;
        let summary = |((value, weight), count)| Summary {
            value,
            weight,
            count,
        };
        Ok(values
            .into_iter()
            .zip(weights)
            .zip(counts)
            .map(summary)
            .collect())
    }
}

fn read_link(objective: &str) -> Result<Link> {
    let words: Vec<_> = objective.split_ascii_whitespace().collect();
    let slope = words
        .iter()
        .find_map(|word| word.strip_prefix("sigmoid:")?.parse().ok());
    match words[..] {
        [
            "regression" | "regression_l1" | "huber" | "fair" | "quantile" | "mape" | "lambdarank"
            | "rank_xendcg" | "custom",
        ] => Ok(Link::Identity),
        ["poisson" | "gamma" | "tweedie"] => Ok(Link::Exp),
        ["binary" | "cross_entropy" | "multiclassova", ..] => {
            Ok(Link::Sigmoid(slope.unwrap_or(1.0)))
        }
        ["multiclass", ..] => Ok(Link::Softmax),
        _ => Err(Error::Invalid(format!(
            "a model with the objective '{objective}' cannot be scored"
        ))),
    }
}

/// `footer` has the lines after the trees.
fn read_features(header: &Section, footer: &[&str]) -> Result<Vec<Feature>> {
    let count = header.one::<u32>("max_feature_idx")? as usize + 1;
    let feature = |name: String| Feature {
        name: unescape(name),
        ..Feature::default()
    };
    let mut features: Vec<Feature> = header
        .list("feature_names", count)?
        .into_iter()
        .map(feature)
        .collect();
    let infos: Vec<String> = header.list("feature_infos", count)?;
    let after = |prefix: &str| footer.iter().find_map(|line| line.strip_prefix(prefix));
    let lists: Option<Vec<Vec<Value>>> =
        serde_json::from_str(after("pandas_categorical:").unwrap_or("null")).map_err(|error| {
            malformed(&format!("pandas_categorical is no list of lists: {error}"))
        })?;
    let Some(lists) = lists.filter(|lists| !lists.is_empty()) else {
        return Ok(features);
    };
    // The lists are in the order of the categorical features, but do not name them.
    let named = after("[categorical_feature: ")
        .unwrap_or("")
        .trim_end_matches(']')
        .split(',');
    let named: Vec<usize> = named
        .filter_map(|index| index.parse().ok())
        .filter(|&index| index < count)
        .collect();
    let described = (0..count)
        .filter(|&index| !infos[index].starts_with('[') && infos[index] != "none")
        .collect();
    let Some(mut owners) = [named, described]
        .into_iter()
        .find(|owners| owners.len() == lists.len())
    else {
        return Err(Error::Invalid("the model cannot be scored: it does not say which features its pandas categories belong to".into()));
    };
    owners.sort_unstable();
    for (owner, list) in owners.into_iter().zip(lists) {
        let text = |value: Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        features[owner].categories = Some(list.into_iter().map(text).collect());
    }
    Ok(features)
}

fn read_tree(section: &Section, features: usize) -> Result<Tree> {
    if section.0.get("is_linear").is_some_and(|flag| *flag != "0") {
        return Err(Error::Invalid(
            "a model with linear leaves cannot be scored".into(),
        ));
    }
    let leaves = section.summaries(
        "leaf",
        section.list("leaf_value", section.one("num_leaves")?)?,
    )?;
    let count = leaves
        .len()
        .checked_sub(1)
        .ok_or_else(|| malformed("there are no leaves"))?;
    let sets = section.one::<u32>("num_cat")? as usize;
    let boundaries: Vec<usize> = section.list("cat_boundaries", sets + usize::from(sets > 0))?;
    let words: Vec<u32> = section.list("cat_threshold", boundaries.last().copied().unwrap_or(0))?;
    let (chosen, kinds) = (
        section.list::<usize>("split_feature", count)?,
        section.list::<u8>("decision_type", count)?,
    );
    let (left, right) = (
        section.list("left_child", count)?,
        section.list("right_child", count)?,
    );
    let (thresholds, gains) = (
        section.list::<f64>("threshold", count)?,
        section.optional("split_gain", count)?,
    );
    let summaries = section.summaries("internal", section.optional("internal_value", count)?)?;
    let mut is_set_used = vec![false; sets];
    let split = |index: usize| {
        let (value, kind) = (thresholds[index], kinds[index]);
        let rule = if kind & 1 == 1 {
            // Each set is used once, so the sets take no more memory than their text.
            let set = Some(value as usize).filter(|&set| {
                value >= 0.0 && set < sets && !std::mem::replace(&mut is_set_used[set], true)
            });
            let set = set
                .filter(|_| boundaries.is_sorted())
                .map(|set| words[boundaries[set]..boundaries[set + 1]].to_vec());
            Rule::Categories(set.ok_or_else(|| malformed("a set of categories is out of range"))?)
        } else {
            let missing = [Missing::None, Missing::ZeroAndNan, Missing::Nan]
                .get(usize::from(kind >> 2))
                .filter(|_| !value.is_nan());
            let missing = *missing
                .ok_or_else(|| malformed("a threshold or its decision_type is impossible"))?;
            Rule::Threshold {
                value,
                missing,
                missing_left: kind & 2 != 0,
            }
        };
        match chosen[index] {
            feature if feature >= features => {
                Err(malformed(&format!("feature {feature} is out of range")))
            }
            feature => Ok(Split {
                feature,
                rule,
                children: [left[index], right[index]],
                gain: gains[index],
                summary: summaries[index],
            }),
        }
    };
    let tree = Tree {
        splits: (0..count).map(split).collect::<Result<_>>()?,
        leaves,
        shrinkage: section.one("shrinkage").unwrap_or(1.0),
    };
    check_shape(&tree).map(|()| tree)
}

/// Every node must be reached from the root exactly once.
fn check_shape(tree: &Tree) -> Result<()> {
    let mut seen = [
        vec![false; tree.splits.len()],
        vec![false; tree.leaves.len()],
    ];
    let mut open = vec![tree.root()];
    while let Some(node) = open.pop() {
        let (is_leaf, index) = (node < 0, node.max(!node) as usize);
        let seen = seen[usize::from(is_leaf)]
            .get_mut(index)
            .ok_or_else(|| malformed(&format!("child {node} is out of range")))?;
        if std::mem::replace(seen, true) {
            return Err(malformed("there is a cycle, or a node with two parents"));
        } else if !is_leaf {
            open.extend(tree.splits[index].children);
        }
    }
    match seen.iter().flatten().all(|&seen| seen) {
        true => Ok(()),
        false => Err(malformed(
            "there is a cycle, or a node that cannot be reached",
        )),
    }
}

fn malformed(cause: &str) -> Error {
    Error::Invalid(format!("malformed model: {cause}"))
}

//! A trained model, laid out as LightGBM's text has it.

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub features: Vec<Feature>,
    pub link: Link,
    /// Tree i adds to the score of output i % `outputs`.
    pub outputs: usize,
    /// Whether scores are means over the iterations, as in a random forest, rather than sums.
    pub is_average: bool,
    pub trees: Vec<Tree>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Feature {
    pub name: String,
    /// The text of each code, if the feature is given as text.
    pub categories: Option<Vec<String>>,
    /// The least and greatest value seen, which the text records.
    pub range: Option<(f64, f64)>,
}

/// How scores become predictions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Link {
    Identity,
    Exp,
    /// With this slope, for each output.
    Sigmoid(f64),
    Softmax,
}

/// The root is the first split, or the only leaf.
#[derive(Debug, Clone, PartialEq)]
pub struct Tree {
    pub splits: Vec<Split>,
    pub leaves: Vec<Summary>,
    pub shrinkage: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Split {
    pub feature: usize,
    pub rule: Rule,
    /// Left, then right: the index of a split, or the complement of a leaf's.
    pub children: [i32; 2],
    pub gain: f64,
    pub summary: Summary,
}

/// The training rows that reached a node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Summary {
    pub value: f64,
    /// Their sum of hessians.
    pub weight: f64,
    pub count: u64,
}

/// Which values go left.
#[derive(Debug, Clone, PartialEq)]
pub enum Rule {
    /// Those up to `value`.
    Threshold {
        value: f64,
        missing: Missing,
        missing_left: bool,
    },
    /// Those whose bit is set.
    Categories(Vec<u32>),
}

/// Which values a threshold takes as missing. The numbers are LightGBM's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    /// None: NaN is read as 0.
    None = 0,
    ZeroAndNan = 1,
    Nan = 2,
}

impl Rule {
    pub fn sends_nan_left(&self) -> bool {
        match *self {
            Self::Threshold {
                value,
                missing: Missing::None,
                ..
            } => value >= 0.0,
            Self::Threshold { missing_left, .. } => missing_left,
            Self::Categories(_) => false,
        }
    }
}

impl Link {
    /// Turns one row's scores into its predictions.
    pub(super) fn apply(self, scores: &mut [f64]) {
        match self {
            Self::Identity => {}
            Self::Exp => scores.iter_mut().for_each(|score| *score = score.exp()),
            Self::Sigmoid(slope) => scores
                .iter_mut()
                .for_each(|score| *score = 1.0 / (1.0 + (-slope * *score).exp())),
            Self::Softmax => {
                let top = scores.iter().copied().fold(f64::MIN, f64::max);
                scores
                    .iter_mut()
                    .for_each(|score| *score = (*score - top).exp());
                let sum: f64 = scores.iter().sum();
                scores.iter_mut().for_each(|score| *score /= sum);
            }
        }
    }
}

impl Tree {
    /// The root, numbered as a child is.
    pub fn root(&self) -> i32 {
        if self.splits.is_empty() { !0 } else { 0 }
    }

    /// Each node, numbered as a child is, with its depth. They come level by level, so the children
    /// of the i-th split to come are nodes 2i + 1 and 2i + 2.
    pub fn walk(&self) -> Vec<(i32, u32)> {
        let (mut nodes, mut next) = (vec![(self.root(), 0)], 0);
        while let Some(&(node, depth)) = nodes.get(next) {
            if let Ok(split) = usize::try_from(node) {
                nodes.extend(self.splits[split].children.map(|child| (child, depth + 1)));
            }
            next += 1;
        }
        nodes
    }
}

//! `gbdt_trees`: the nodes of a model, as a table or as a list.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, ListBuilder, StringArray,
    StringBuilder, StructArray,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion_cuda_kernels::boosting::{Feature, Forest, Model, Rule, Split, Summary};

use super::SECTION;
use super::models::{check_model_type, texts};
use crate::execution::failure;
use crate::planner::{Call, TableFunction};

const NAME: &str = "gbdt_trees";

struct Node<'a> {
    tree: usize,
    node: usize,
    depth: u32,
    summary: Summary,
    /// Its split, its feature and its left child, unless it is a leaf.
    split: Option<(&'a Split, &'a Feature, usize)>,
}

fn nodes_of(model: &Model) -> Vec<Node<'_>> {
    let mut nodes = Vec::new();
    for (index, tree) in model.trees.iter().enumerate() {
        let mut lefts = (1..).step_by(2);
        for (node, (place, depth)) in tree.walk().into_iter().enumerate() {
            let split = usize::try_from(place).ok().map(|place| &tree.splits[place]);
            let summary = split.map_or_else(|| tree.leaves[!place as usize], |split| split.summary);
            let split = split.map(|split| {
                (
                    split,
                    &model.features[split.feature],
                    lefts.next().unwrap_or(0),
                )
            });
            nodes.push(Node {
                tree: index,
                node,
                depth,
                summary,
                split,
            });
        }
    }
    nodes
}

fn to_structs(nodes: &[Node]) -> Result<StructArray> {
    let whole = |of: fn(&Node) -> Option<usize>| {
        Arc::new(
            nodes
                .iter()
                .map(|node| Some(of(node)? as i64))
                .collect::<Int64Array>(),
        ) as ArrayRef
    };
    let number = |of: fn(&Node) -> Option<f64>| {
        Arc::new(nodes.iter().map(of).collect::<Float64Array>()) as ArrayRef
    };
    let splits = || nodes.iter().map(|node| node.split);
    let threshold = |node: &Node| match node.split?.0.rule {
        Rule::Threshold { value, .. } => Some(value),
        Rule::Categories(_) => None,
    };
    let mut categories = ListBuilder::new(StringBuilder::new());
    categories.extend(
        splits().map(|split| split.and_then(|(split, feature, _)| left_categories(split, feature))),
    );
    let columns = [
        ("tree", whole(|node| Some(node.tree))),
        ("node", whole(|node| Some(node.node))),
        ("depth", whole(|node| Some(node.depth as usize))),
        (
            "feature",
            Arc::new(
                splits()
                    .map(|split| Some(&split?.1.name))
                    .collect::<StringArray>(),
            ),
        ),
        ("threshold", number(threshold)),
        ("categories", Arc::new(categories.finish())),
        (
            "missing_left",
            Arc::new(
                splits()
                    .map(|split| Some(split?.0.rule.sends_nan_left()))
                    .collect::<BooleanArray>(),
            ),
        ),
        ("left_child", whole(|node| Some(node.split?.2))),
        ("right_child", whole(|node| Some(node.split?.2 + 1))),
        ("gain", number(|node| Some(node.split?.0.gain))),
        ("value", number(|node| Some(node.summary.value))),
        ("weight", number(|node| Some(node.summary.weight))),
        ("count", whole(|node| Some(node.summary.count as usize))),
    ];
    let field =
        |(name, column): &(&str, ArrayRef)| Field::new(*name, column.data_type().clone(), true);
    Ok(StructArray::try_new(
        columns.iter().map(field).collect(),
        columns.map(|column| column.1).into(),
        None,
    )?)
}

/// The categories that go left: their texts, or their codes if the model has no texts.
fn left_categories(split: &Split, feature: &Feature) -> Option<Vec<Option<String>>> {
    let Rule::Categories(words) = &split.rule else {
        return None;
    };
    let codes = (0..32 * words.len()).filter(|code| words[code / 32] >> (code % 32) & 1 == 1);
    let text = |code: usize| {
        feature
            .categories
            .as_ref()
            .and_then(|texts| texts.get(code).cloned())
            .or_else(|| Some(code.to_string()))
    };
    Some(codes.map(text).collect())
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ListNodes(Signature);

impl ListNodes {
    pub fn new() -> Self {
        Self(Signature::any(1, Volatility::Immutable))
    }
}

impl ScalarUDFImpl for ListNodes {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        let [model] = take_function_args(NAME, given)?;
        check_model_type(NAME, model)?;
        Ok(DataType::new_list(
            DataType::Struct(to_structs(&[])?.fields().clone()),
            true,
        ))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let models = call.args[0].to_array(call.number_rows)?;
        let parse =
            |text: Option<&str>| text.map(Forest::shared).transpose().map_err(failure(NAME));
        let forests = texts(&models)
            .into_iter()
            .map(parse)
            .collect::<Result<Vec<_>>>()?;
        let lists: Vec<_> = forests
            .iter()
            .map(|forest| {
                forest
                    .as_ref()
                    .map_or(vec![], |forest| nodes_of(&forest.model))
            })
            .collect();
        let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
        let nodes = to_structs(&lists.into_iter().flatten().collect::<Vec<_>>())?;
        let field = Arc::new(Field::new_list_field(
            DataType::Struct(nodes.fields().clone()),
            true,
        ));
        let nulls = forests.iter().map(Option::is_some).collect();
        Ok(ColumnarValue::Array(Arc::new(ListArray::try_new(
            field,
            offsets,
            Arc::new(nodes),
            Some(nulls),
        )?)))
    }

    fn documentation(&self) -> Option<&Documentation> {
        static DOCUMENTATION: LazyLock<Documentation> = LazyLock::new(|| {
            let description = "The nodes of a model: `tree`, `node`, `depth`, `feature`, `threshold`, `categories` (those that go left), \
                `missing_left`, `left_child`, `right_child`, `gain`, `value`, `weight` and `count`. In `FROM` it gives a row for each node; \
                elsewhere, a list of structs.";
            Documentation::builder(SECTION, description, "gbdt_trees(model)")
                .with_argument("model", "In `FROM`, a table or subquery with one column, or with one named `model`. Its other columns are kept.")
                .with_sql_example("```sql\nSELECT feature, sum(gain) FROM gbdt_trees((SELECT model FROM m)) GROUP BY feature;\n```")
                .build()
        });
        Some(&DOCUMENTATION)
    }
}

#[derive(Debug)]
pub(super) struct NodeTable;

impl TableFunction for NodeTable {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> &'static [&'static str] {
        &["model"]
    }

    fn options(&self) -> &'static [&'static str] {
        &[]
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan> {
        let models = call.relation("model")?;
        let mut others = models.schema().columns();
        let Some(place) = others
            .iter()
            .position(|column| others.len() == 1 || column.name == "model")
        else {
            return plan_err!("{NAME} needs a relation with one column, or with one named model");
        };
        let (model, node) = (
            Expr::Column(others.remove(place)),
            Column::from_name("__node"),
        );
        let list = ScalarUDF::from(ListNodes::new())
            .call(vec![model])
            .alias(node.name());
        let kept = || others.iter().cloned().map(Expr::Column);
        let layout = to_structs(&[])?;
        if let Some(Column { name, .. }) =
            (others.iter()).find(|column| layout.column_by_name(&column.name).is_some())
        {
            return plan_err!(
                "{NAME} adds a column '{name}', but the models have one: rename it in a subquery"
            );
        }
        let fields = layout
            .column_names()
            .into_iter()
            .map(|name| get_field(Expr::Column(node.clone()), name).alias(name));
        let listed = LogicalPlanBuilder::from(models)
            .project(kept().chain([list]))?
            .unnest_column(node.clone())?;
        listed
            .filter(Expr::Column(node.clone()).is_not_null())?
            .project(kept().chain(fields))?
            .build()
    }
}

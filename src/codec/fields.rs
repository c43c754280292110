//! Serde for the fields whose types are DataFusion's, and for the settings.

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{ColumnarValue, Signature, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::protobuf;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::PhysicalCodec;
use crate::config::Settings;

thread_local! {
    /// The session that is decoding a plan, since serde has no way to pass it down.
    static READER: RefCell<Option<Arc<TaskContext>>> = const { RefCell::new(None) };
}

/// Runs `decode` with the functions and settings of `context` at hand.
pub(crate) fn reading<T>(context: &TaskContext, decode: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<TaskContext>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            READER.set(self.0.take());
        }
    }
    let copy = TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    );
    let _restore = Restore(READER.replace(Some(Arc::new(copy))));
    decode()
}

/// The session that is decoding. DataFusion names none for a function, so that gets the default.
pub(crate) fn reader() -> Arc<TaskContext> {
    READER.with_borrow(Clone::clone).unwrap_or_default()
}

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.exported().serialize(serializer)
    }
}

/// Device memory is then charged to the reader's session.
impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries = Vec::deserialize(deserializer)?;
        let own = Self::of(reader().session_config().options()).map_err(de::Error::custom)?;
        let refused = || de::Error::custom(format!("the settings {entries:?} are not allowed"));
        own.importing(&entries).ok_or_else(refused)
    }
}

/// The signature of a function that coerces its own arguments.
pub(crate) fn own_signature() -> Signature {
    Signature::user_defined(Volatility::Immutable)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct EncodedSchema(#[serde(with = "schema")] pub SchemaRef);

pub(crate) mod schema {
    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        let message = protobuf::Schema::try_from(&**schema).map_err(ser::Error::custom)?;
        message.encode_to_vec().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        let message: protobuf::Schema = message(&Vec::deserialize(deserializer)?)?;
        Ok(Arc::new(
            Schema::try_from(&message).map_err(de::Error::custom)?,
        ))
    }
}

fn message<M: Message + Default, E: de::Error>(bytes: &[u8]) -> Result<M, E> {
    M::decode(bytes).map_err(E::custom)
}

/// For a `Vec` or an `Option` of logical expressions.
pub(crate) mod exprs {
    use datafusion::logical_expr::Expr;
    use datafusion_proto::logical_plan::from_proto::parse_expr;
    use datafusion_proto::logical_plan::to_proto::serialize_exprs;

    use super::*;
    use crate::codec::LogicalCodec;

    pub trait Exprs {
        fn from_vec(exprs: Vec<Expr>) -> Self;
    }

    impl Exprs for Vec<Expr> {
        fn from_vec(exprs: Vec<Expr>) -> Self {
            exprs
        }
    }

    impl Exprs for Option<Expr> {
        fn from_vec(mut exprs: Vec<Expr>) -> Self {
            exprs.pop()
        }
    }

    pub fn serialize<'a, S: Serializer>(
        exprs: impl IntoIterator<Item = &'a Expr>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let messages =
            serialize_exprs(exprs, &LogicalCodec::default()).map_err(ser::Error::custom)?;
        serializer.collect_seq(messages.iter().map(Message::encode_to_vec))
    }

    pub fn deserialize<'de, T: Exprs, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        let parse = |bytes: Vec<u8>| {
            parse_expr(&message(&bytes)?, &reader(), &LogicalCodec::default())
                .map_err(de::Error::custom)
        };
        let exprs = Vec::deserialize(deserializer)?.into_iter().map(parse);
        exprs.collect::<Result<_, _>>().map(T::from_vec)
    }
}

/// Puts the values of those scalar subqueries that have run in their places.
pub(crate) fn bind_subqueries(expr: &Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
    let no_rows = RecordBatch::new_empty(Arc::new(Schema::empty()));
    let bind = |part: Arc<dyn PhysicalExpr>| {
        let value = part
            .is::<ScalarSubqueryExpr>()
            .then(|| part.evaluate(&no_rows));
        Ok(match value {
            Some(Ok(ColumnarValue::Scalar(value))) => Transformed::yes(lit(value)),
            _ => Transformed::no(part),
        })
    };
    Arc::clone(expr).transform_up(bind).data()
}

/// Physical expressions, with the schema that they read.
pub(crate) struct BoundExprs(pub Vec<Arc<dyn PhysicalExpr>>, pub SchemaRef);

impl Serialize for BoundExprs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = |expr| {
            Ok(
                serialize_physical_expr(&bind_subqueries(expr)?, &PhysicalCodec::default())?
                    .encode_to_vec(),
            )
        };
        let exprs: Result<Vec<_>> = self.0.iter().map(encode).collect();
        (
            exprs.map_err(ser::Error::custom)?,
            EncodedSchema(Arc::clone(&self.1)),
        )
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for BoundExprs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (exprs, EncodedSchema(schema)): (Vec<Vec<u8>>, _) =
            Deserialize::deserialize(deserializer)?;
        let parse = |bytes: Vec<u8>| {
            parse_physical_expr(
                &message(&bytes)?,
                &reader(),
                &schema,
                &PhysicalCodec::default(),
            )
            .map_err(de::Error::custom)
        };
        let exprs = exprs.into_iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self(exprs, schema))
    }
}

pub(crate) mod sort_options {
    use datafusion::arrow::compute::SortOptions;

    use super::*;

    pub fn serialize<S: Serializer>(all: &[SortOptions], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(all.iter().map(|sort| (sort.descending, sort.nulls_first)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<SortOptions>, D::Error> {
        let pairs = Vec::deserialize(deserializer)?.into_iter();
        Ok(pairs
            .map(|(descending, nulls_first)| SortOptions::new(descending, nulls_first))
            .collect())
    }
}

/// For one of DataFusion's own aggregate functions, or none.
pub(crate) mod stock_aggregate {
    use datafusion::functions_aggregate::all_default_aggregate_functions;
    use datafusion::logical_expr::AggregateUDF;

    use super::*;

    type Function = Option<Arc<AggregateUDF>>;

    pub fn serialize<S: Serializer>(function: &Function, serializer: S) -> Result<S::Ok, S::Error> {
        function
            .as_ref()
            .map(|function| function.name())
            .serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Function, D::Error> {
        let find = |name: String| {
            let mut all = all_default_aggregate_functions().into_iter();
            let found = all.find(|function| function.name() == name);
            found.ok_or_else(|| de::Error::custom(format!("there is no function {name}")))
        };
        Option::deserialize(deserializer)?.map(find).transpose()
    }
}

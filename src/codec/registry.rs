//! The types that the codecs know, and the bytes that stand for a value of one.
//!
//! Those are [`MAGIC`], and then in MessagePack the release, the type's tag and the value.

use std::any::{Any, type_name};
use std::sync::{Arc, LazyLock};

use datafusion::catalog::TableProvider;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{AggregateUDF, AggregateUDFImpl, LogicalPlan, ScalarUDF};
use datafusion::physical_plan::ExecutionPlan;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Portable;
use crate::SessionStateBuilderExt;
use crate::planner::{Node, Operation, Options};

/// No protobuf message starts with a zero, so another codec's bytes are not taken for ours.
const MAGIC: &[u8] = b"\0cuda";
const RELEASE: &str = env!("CARGO_PKG_VERSION");

pub(super) static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::default();
    registry.scalars("registered", || {
        let mut builder = SessionStateBuilder::new().with_cuda();
        builder.scalar_functions().take().unwrap_or_default()
    });
    super::list_all(&mut registry);
    registry
});

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Default)]
pub(crate) struct Registry {
    pub(super) plans: Kinds<dyn ExecutionPlan, Vec<Plan>, Plan>,
    pub(super) nodes: Kinds<Node, Vec<LogicalPlan>, Node>,
    pub(super) tables: Kinds<dyn TableProvider, (), Arc<dyn TableProvider>>,
    pub(super) scalars: Kinds<ScalarUDF, (), Arc<ScalarUDF>>,
    pub(super) aggregates: Kinds<AggregateUDF, (), Arc<AggregateUDF>>,
}

impl Registry {
    pub fn plan<T: Portable>(&mut self) {
        self.plans.add(
            tag::<T>(),
            |plan| plan.downcast_ref::<T>().map(|plan| write(&plan.spec()?)),
            |bytes, inputs| Ok(Arc::new(T::from_spec(read(bytes)?, inputs)?)),
        );
    }

    pub fn operation<T: Operation + Serialize + DeserializeOwned>(&mut self) {
        self.nodes.add(
            tag::<T>(),
            |node| {
                let operation = (&*node.operation as &dyn Any).downcast_ref::<T>()?;
                let filters = Filters(node.filters.clone());
                Some(write(&(operation, &node.options, filters)))
            },
            |bytes, inputs| {
                let (operation, options, filters): (T, Options, Filters) = read(bytes)?;
                Node::new(Arc::new(operation), inputs, options, filters.0)
            },
        );
    }

    pub fn table<T: TableProvider + Serialize + DeserializeOwned>(&mut self) {
        self.tables.add(
            tag::<T>(),
            |table| table.downcast_ref::<T>().map(write),
            |bytes, ()| Ok(Arc::new(read::<T>(bytes)?)),
        );
    }

    pub fn aggregate<T: AggregateUDFImpl + Serialize + DeserializeOwned>(&mut self) {
        self.aggregates.add(
            tag::<T>(),
            |function| function.inner().downcast_ref::<T>().map(write),
            |bytes, ()| Ok(Arc::new(read::<T>(bytes)?.into())),
        );
    }

    /// Functions that differ in name, and that `make` builds afresh.
    pub fn scalars(&mut self, tag: &'static str, make: fn() -> Vec<Arc<ScalarUDF>>) {
        let known = make();
        self.scalars.add(
            tag,
            move |function| {
                let is_known = known.iter().any(|known| **known == *function);
                is_known.then(|| write(&function.name()))
            },
            move |bytes, ()| {
                let name: String = read(bytes)?;
                let found = make().into_iter().find(|function| function.name() == name);
                found.ok_or_else(|| damaged(format!("there is no function {name}")))
            },
        );
    }
}

#[derive(Serialize, Deserialize)]
struct Filters(#[serde(with = "super::exprs")] Vec<datafusion::logical_expr::Expr>);

/// The kinds of `Value`, each of which is read back as a `Decoded` with the help of `Inputs`.
pub(super) struct Kinds<Value: ?Sized, Inputs, Decoded>(Vec<Kind<Value, Inputs, Decoded>>);

struct Kind<Value: ?Sized, Inputs, Decoded> {
    tag: &'static str,
    write: Box<Write<Value>>,
    read: Box<Read<Inputs, Decoded>>,
}

/// Gives `None` for a value of another kind.
type Write<Value> = dyn Fn(&Value) -> Option<Result<Vec<u8>>> + Send + Sync;
type Read<Inputs, Decoded> = dyn Fn(&[u8], Inputs) -> Result<Decoded> + Send + Sync;

impl<Value: ?Sized, Inputs, Decoded> Default for Kinds<Value, Inputs, Decoded> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Value: ?Sized, Inputs, Decoded> Kinds<Value, Inputs, Decoded> {
    fn add(
        &mut self,
        tag: &'static str,
        write: impl Fn(&Value) -> Option<Result<Vec<u8>>> + Send + Sync + 'static,
        read: impl Fn(&[u8], Inputs) -> Result<Decoded> + Send + Sync + 'static,
    ) {
        let (write, read) = (Box::new(write), Box::new(read));
        self.0.push(Kind { tag, write, read });
    }

    /// Gives `None`, and writes nothing, if the value is not ours.
    pub fn encode(&self, value: &Value, buffer: &mut Vec<u8>) -> Option<Result<()>> {
        let try_kind = |kind: &Kind<_, _, _>| Some((kind.tag, (kind.write)(value)?));
        let (tag, body) = self.0.iter().find_map(try_kind)?;
        Some(body.and_then(|body| {
            buffer.extend([MAGIC, &write(&(RELEASE, tag))?, &body].concat());
            Ok(())
        }))
    }

    /// Gives `None` if the bytes are not ours.
    pub fn decode(&self, bytes: &[u8], inputs: Inputs) -> Option<Result<Decoded>> {
        let mut rest = bytes.strip_prefix(MAGIC)?;
        let header = rmp_serde::from_read(&mut rest).map_err(damaged);
        Some(header.and_then(|(release, tag): (String, String)| {
            check_release(&release)?;
            let kind = self.0.iter().find(|kind| kind.tag == tag);
            (kind
                .ok_or_else(|| damaged(format!("there is no {tag}")))?
                .read)(rest, inputs)
        }))
    }
}

fn check_release(release: &str) -> Result<()> {
    if release != RELEASE {
        return exec_err!(
            "the plan is from datafusion-cuda {release}, but this is {RELEASE}: use one release on both sides"
        );
    }
    Ok(())
}

fn tag<T>() -> &'static str {
    type_name::<T>().rsplit("::").next().unwrap_or_default()
}

fn write<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    rmp_serde::to_vec(value).map_err(|error| exec_datafusion_err!("cannot encode a plan: {error}"))
}

fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> datafusion::error::DataFusionError {
    exec_datafusion_err!("cannot decode a plan: {cause}")
}

//! The three ways to add the extension to a session.

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;

use crate::config::{CudaOptions, Settings};
use crate::{boosting, distance, neighbors, percentile, planner, status};

/// Each capability adds its functions, rules and planners here.
fn install(builder: &mut SessionStateBuilder) {
    status::register(builder);
    percentile::register(builder);
    planner::register(builder);
    distance::register(builder);
    neighbors::register(builder);
    crate::graph::register(builder);
    crate::index::register(builder);
    crate::vector_files::register(builder);
    boosting::register(builder);
}

/// A context with DataFusion's default features and this extension.
pub fn session_context() -> SessionContext {
    let builder = SessionStateBuilder::new().with_default_features();
    builder.with_cuda().build().into()
}

/// Adds the extension to an existing context, and so to its clones. A second call does nothing.
///
/// The context keeps its tables, settings, functions, rules and query planner. DataFusion forgets
/// prepared statements when a session is rebuilt, so register before `PREPARE`.
///
/// # Errors
/// If a `DATAFUSION_CUDA_*` environment variable holds a value that its setting does not allow.
pub fn register(context: &mut SessionContext) -> Result<()> {
    let shared = context.state_ref();
    let mut state = shared.write();
    if !state.table_functions().contains_key(status::NAME) {
        let extended = SessionStateBuilder::new_from_existing(state.clone())
            .with_session_id(state.session_id().to_owned())
            .with_cuda()
            .build();
        Settings::of(extended.config_options())?;
        *state = extended;
    }
    Ok(())
}

/// Adds [`with_cuda`](Self::with_cuda) to DataFusion's [`SessionStateBuilder`].
pub trait SessionStateBuilderExt {
    /// Adds the extension's settings, functions and rules, and wraps the query planner.
    ///
    /// Call it last: methods such as `with_config` and `with_query_planner` replace what the
    /// builder held. A second call adds nothing.
    #[must_use]
    fn with_cuda(self) -> Self;
}

impl SessionStateBuilderExt for SessionStateBuilder {
    fn with_cuda(mut self) -> Self {
        let config = self.config().get_or_insert_default();
        let extensions = &mut config.options_mut().extensions;
        // Sessions made from one configuration must not share its memory account.
        let given = extensions.get::<CudaOptions>();
        extensions.insert(given.map_or_else(CudaOptions::default, CudaOptions::with_new_account));

        let table_functions = self.table_functions().get_or_insert_default();
        if !table_functions.contains_key(status::NAME) {
            install(&mut self);
        }
        self
    }
}

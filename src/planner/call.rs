//! The arguments of a call to a table function, matched to its parameters and options.

use std::collections::BTreeMap;

use datafusion::arrow::datatypes::Field;
use datafusion::common::{DFSchema, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, TableFactor, Value,
};

use super::{Options, TableFunction, catalog};

/// Each method takes the argument of a parameter or an option, by its name.
pub(crate) struct Call<'a> {
    function: &'a dyn TableFunction,
    arguments: BTreeMap<&'static str, ast::Expr>,
    context: &'a mut dyn RelationPlannerContext,
}

impl<'a> Call<'a> {
    pub(super) fn bind(
        function: &'a dyn TableFunction,
        given: Vec<FunctionArg>,
        context: &'a mut dyn RelationPlannerContext,
    ) -> Result<Self> {
        let (name, parameters, options) =
            (function.name(), function.parameters(), function.options());
        let usage = || {
            format!(
                "{name}({} [, option => value ...]), whose options are {}",
                parameters.join(", "),
                options.join(", ")
            )
        };
        let mut known = parameters.iter().chain(options).copied();
        let all = known.clone();
        let (mut arguments, mut after_named) = (BTreeMap::new(), false);
        for argument in given {
            let (key, value) = match argument {
                FunctionArg::Named { name: key, arg, .. }
                | FunctionArg::ExprNamed {
                    name: ast::Expr::Identifier(key),
                    arg,
                    ..
                } => {
                    after_named = true;
                    let found = all
                        .clone()
                        .find(|known| known.eq_ignore_ascii_case(&key.value));
                    (
                        found.ok_or_else(|| {
                            plan_datafusion_err!(
                                "{name} has no option '{}': the call is {}",
                                key.value,
                                usage()
                            )
                        })?,
                        arg,
                    )
                }
                FunctionArg::Unnamed(arg) if !after_named => (
                    known.next().ok_or_else(|| {
                        plan_datafusion_err!(
                            "{name} has too many arguments: the call is {}",
                            usage()
                        )
                    })?,
                    arg,
                ),
                other => {
                    return plan_err!(
                        "{name} needs a name for the argument {other}: the call is {}",
                        usage()
                    );
                }
            };
            let FunctionArgExpr::Expr(value) = value else {
                return plan_err!("{name} cannot take {value} as {key}");
            };
            if arguments.insert(key, value).is_some() {
                return plan_err!("{name} was given {key} twice");
            }
        }
        match parameters
            .iter()
            .find(|parameter| !arguments.contains_key(*parameter))
        {
            Some(missing) => plan_err!(
                "{name} lacks its argument {missing}: the call is {}",
                usage()
            ),
            None => Ok(Self {
                function,
                arguments,
                context,
            }),
        }
    }

    /// A table, view or CTE by its name, a file by its path, or a subquery in parentheses.
    pub fn relation(&mut self, parameter: &str) -> Result<LogicalPlan> {
        let name = match self.take(parameter)? {
            ast::Expr::Subquery(subquery) => {
                return self.context.plan(TableFactor::Derived { lateral: false, subquery, alias: None, sample: None });
            }
            ast::Expr::CompoundIdentifier(parts) => parts,
            other => vec![identifier(&other).ok_or_else(|| {
                plan_datafusion_err!(
                    "{} needs a table's name, a file's path or a subquery in parentheses as {parameter}, but got {other}",
                    self.function.name()
                )
            })?],
        };
        catalog::scan(self.context, name.into())
    }

    /// A column of `relation`, perhaps named in single quotes, or any expression over its columns.
    pub fn column(&mut self, parameter: &str, relation: &LogicalPlan) -> Result<Expr> {
        let argument = self.take(parameter)?;
        self.over(argument, relation)
    }

    /// Like [`Self::column`], for an option: none, one, or several in square brackets. The option is
    /// read once for each relation, and its columns come in that order.
    pub fn columns<const N: usize>(
        &mut self,
        option: &str,
        relations: [&LogicalPlan; N],
    ) -> Result<Vec<[Expr; N]>> {
        let arguments = match self.arguments.remove(option) {
            Some(ast::Expr::Array(array)) => array.elem,
            other => other.into_iter().collect(),
        };
        let each = |argument: ast::Expr| {
            let mut columns = relations.map(|_| Expr::default());
            for (column, relation) in columns.iter_mut().zip(relations) {
                *column = self.over(argument.clone(), relation)?;
            }
            Ok(columns)
        };
        arguments.into_iter().map(each).collect()
    }

    /// An option that names a column of the result, as an identifier or a string.
    pub fn name(&mut self, option: &str) -> Result<Option<String>> {
        let name = |argument| match identifier(&argument) {
            Some(name) => Ok(self.context.normalize_ident(name)),
            None => plan_err!(
                "{} needs a name as {option}, but got {argument}",
                self.function.name()
            ),
        };
        self.arguments.remove(option).map(name).transpose()
    }

    /// Takes all the arguments that are left, which must be constants or parameters.
    pub fn options(&mut self) -> Result<Options> {
        let mut options = Options::new(self.function.name());
        for (name, argument) in std::mem::take(&mut self.arguments) {
            if let ast::Expr::Identifier(word) = &argument {
                return plan_err!(
                    "{} needs a value as {name}: for text, write '{}'",
                    self.function.name(),
                    word.value
                );
            }
            let mut value = self.context.sql_to_expr(argument, &DFSchema::empty())?;
            if let Expr::Placeholder(parameter) = &mut value {
                let field = Field::new("", self.function.option_type(name), true);
                parameter.field.get_or_insert(field.into());
            }
            options = options.with(name, value);
        }
        Ok(options)
    }

    fn take(&mut self, parameter: &str) -> Result<ast::Expr> {
        let argument = self.arguments.remove(parameter);
        argument.ok_or_else(|| {
            plan_datafusion_err!("{} lacks its argument {parameter}", self.function.name())
        })
    }

    fn over(&mut self, argument: ast::Expr, relation: &LogicalPlan) -> Result<Expr> {
        let argument = identifier(&argument).map_or(argument, ast::Expr::Identifier);
        self.context.sql_to_expr(argument, relation.schema())
    }
}

/// An identifier, or a string that stands for one.
fn identifier(argument: &ast::Expr) -> Option<Ident> {
    match argument {
        ast::Expr::Identifier(name) => Some(name.clone()),
        ast::Expr::Value(value) => match &value.value {
            Value::SingleQuotedString(text) => Some(Ident::with_quote('\'', text)),
            _ => None,
        },
        _ => None,
    }
}

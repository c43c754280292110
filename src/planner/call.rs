//! The arguments of a call to a table function, matched to its parameters and options.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::Float64Array;
use datafusion::arrow::datatypes::Field;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{DFSchema, internal_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, TableFactor, Value,
};

use super::{Options, TableFunction, catalog};

/// An argument as SQL spells it, or as a DataFrame method gives it.
#[derive(Clone, Debug)]
pub(crate) enum Argument {
    Sql(Box<ast::Expr>),
    Relation(Box<LogicalPlan>),
    Expr(Box<Expr>),
    List(Vec<Argument>),
}

impl From<Expr> for Argument {
    fn from(expr: Expr) -> Self {
        Self::Expr(Box::new(expr))
    }
}

/// Each method takes the argument of a parameter or an option, by its name.
pub(crate) struct Call<'a> {
    function: &'a dyn TableFunction,
    arguments: BTreeMap<&'static str, Argument>,
    /// Plans the arguments that are SQL.
    context: Option<&'a mut dyn RelationPlannerContext>,
}

impl<'a> Call<'a> {
    pub(super) fn bind(
        function: &'a dyn TableFunction,
        given: Vec<FunctionArg>,
        context: &'a mut dyn RelationPlannerContext,
    ) -> Result<Self> {
        let read = |argument| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => {
                Ok((None, Argument::Sql(Box::new(value))))
            }
            FunctionArg::Named {
                name,
                arg: FunctionArgExpr::Expr(value),
                ..
            }
            | FunctionArg::ExprNamed {
                name: ast::Expr::Identifier(name),
                arg: FunctionArgExpr::Expr(value),
                ..
            } => Ok((Some(name.value), Argument::Sql(Box::new(value)))),
            other => plan_err!("{} cannot take {other} as an argument", function.name()),
        };
        let given = given.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        Self::new(function, given, Some(context))
    }

    /// Matches arguments, each perhaps with a name, to the function's parameters and options.
    pub fn new(
        function: &'a dyn TableFunction,
        given: impl IntoIterator<Item = (Option<String>, Argument)>,
        context: Option<&'a mut dyn RelationPlannerContext>,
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
        for (key, value) in given {
            let key = match key {
                Some(key) => {
                    after_named = true;
                    let found = all.clone().find(|known| known.eq_ignore_ascii_case(&key));
                    found.ok_or_else(|| format!("has no option '{key}'"))
                }
                None if after_named => Err(format!("needs a name for the argument {value}")),
                None => known.next().ok_or("has too many arguments".to_owned()),
            };
            let key = key
                .map_err(|fault| plan_datafusion_err!("{name} {fault}: the call is {}", usage()))?;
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
        let function = self.function.name();
        let refusal = |given: &dyn fmt::Display| {
            plan_datafusion_err!(
                "{function} needs a table's name, a file's path or a subquery in parentheses as {parameter}, but got {given}"
            )
        };
        let sql = match self.take(parameter)? {
            Argument::Relation(plan) => return Ok(*plan),
            Argument::Sql(sql) => *sql,
            other => return Err(refusal(&other)),
        };
        let name = match sql {
            ast::Expr::Subquery(subquery) => {
                return self.context()?.plan(TableFactor::Derived {
                    lateral: false,
                    subquery,
                    alias: None,
                    sample: None,
                });
            }
            ast::Expr::CompoundIdentifier(parts) => parts,
            other => vec![identifier(&other).ok_or_else(|| refusal(&other))?],
        };
        catalog::scan(self.context()?, name.into())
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
            Some(Argument::Sql(sql)) => match *sql {
                ast::Expr::Array(array) => array.elem,
                other => vec![other],
            }
            .into_iter()
            .map(|sql| Argument::Sql(Box::new(sql)))
            .collect(),
            Some(Argument::List(arguments)) => arguments,
            other => other.into_iter().collect(),
        };
        let each = |argument: Argument| {
            let mut columns = relations.map(|_| Expr::default());
            for (column, relation) in columns.iter_mut().zip(relations) {
                *column = self.over(argument.clone(), relation)?;
                if !column.any_column_refs() && !column.is_volatile() {
                    let function = self.function.name();
                    return plan_err!("{function} needs a column as {option}, but got {argument}");
                }
            }
            Ok(columns)
        };
        arguments.into_iter().map(each).collect()
    }

    /// A vector that reads no column of the call's relations.
    pub fn vector(&mut self, parameter: &str) -> Result<Expr> {
        let argument = self.take(parameter)?;
        if let Argument::Sql(sql) = &argument
            && let Some(vector) = float_list(sql)
        {
            return Ok(vector);
        }
        self.expression(argument, &DFSchema::empty())
    }

    /// An option that names a column of the result, as an identifier or a string.
    pub fn name(&mut self, option: &str) -> Result<Option<String>> {
        let Some(argument) = self.arguments.remove(option) else {
            return Ok(None);
        };
        let name = match &argument {
            Argument::Sql(sql) => {
                let context = self.context()?;
                identifier(sql).map(|name| context.normalize_ident(name))
            }
            Argument::Expr(expr) => {
                let text = expr.as_literal().and_then(|value| value.try_as_str());
                text.flatten().map(str::to_owned)
            }
            _ => None,
        };
        let function = self.function.name();
        let refusal =
            || plan_datafusion_err!("{function} needs a name as {option}, but got {argument}");
        name.ok_or_else(refusal).map(Some)
    }

    /// Takes all the arguments that are left, which must be constants or parameters.
    pub fn options(&mut self) -> Result<Options> {
        let mut options = Options::new(self.function.name());
        for (name, argument) in std::mem::take(&mut self.arguments) {
            if let Argument::Sql(sql) = &argument
                && let ast::Expr::Identifier(word) = &**sql
            {
                return plan_err!(
                    "{} needs a value as {name}: for text, write '{}'",
                    self.function.name(),
                    word.value
                );
            }
            let mut value = self.expression(argument, &DFSchema::empty())?;
            if let Expr::Placeholder(parameter) = &mut value {
                let field = Field::new("", self.function.option_type(name), true);
                parameter.field.get_or_insert(field.into());
            }
            options = options.with(name, value);
        }
        Ok(options)
    }

    fn take(&mut self, parameter: &str) -> Result<Argument> {
        let argument = self.arguments.remove(parameter);
        argument.ok_or_else(|| {
            plan_datafusion_err!("{} lacks its argument {parameter}", self.function.name())
        })
    }

    fn over(&mut self, mut argument: Argument, relation: &LogicalPlan) -> Result<Expr> {
        if let Argument::Sql(sql) = &mut argument
            && let Some(name) = identifier(sql)
        {
            **sql = ast::Expr::Identifier(name);
        }
        normalize_col(self.expression(argument, relation.schema())?, relation)
    }

    fn expression(&mut self, argument: Argument, schema: &DFSchema) -> Result<Expr> {
        match argument {
            Argument::Sql(sql) => self.context()?.sql_to_expr(*sql, schema),
            Argument::Expr(expr) => Ok(*expr),
            other => plan_err!("{} cannot take {other} there", self.function.name()),
        }
    }

    fn context(&mut self) -> Result<&mut (dyn RelationPlannerContext + 'a)> {
        let context = self.context.as_deref_mut();
        context.ok_or_else(|| internal_datafusion_err!("an argument is SQL, but its call is not"))
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sql(sql) => sql.fmt(f),
            Self::Expr(expr) => expr.fmt(f),
            Self::Relation(_) => f.write_str("a relation"),
            Self::List(_) => f.write_str("a list"),
        }
    }
}

/// The value of a list of plain numbers that are not all integers. DataFusion takes longer to fold such a
/// list into a constant than an index takes to answer it.
fn float_list(argument: &ast::Expr) -> Option<Expr> {
    fn number(item: &ast::Expr) -> Option<(f64, &str)> {
        match item {
            ast::Expr::Value(ast::ValueWithSpan {
                value: Value::Number(digits, _),
                ..
            }) => Some((1.0, digits)),
            ast::Expr::UnaryOp {
                op: ast::UnaryOperator::Minus,
                expr,
            } => number(expr).map(|(sign, digits)| (-sign, digits)),
            _ => None,
        }
    }
    let ast::Expr::Array(list) = argument else {
        return None;
    };
    let numbers: Vec<_> = list.elem.iter().map(number).collect::<Option<_>>()?;
    numbers
        .iter()
        .find(|(_, digits)| digits.contains(['.', 'e', 'E']))?;
    let parse = |(sign, digits): (f64, &str)| Some(sign * digits.parse::<f64>().ok()?);
    let values: Vec<_> = numbers.into_iter().map(parse).collect::<Option<_>>()?;
    let values = Arc::new(Float64Array::from(values));
    Some(lit(
        SingleRowListArrayBuilder::new(values).build_list_scalar()
    ))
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

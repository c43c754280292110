//! SQL text that holds several statements, as the shell, sqllogictest files and Python take it.

use std::collections::VecDeque;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::{DFParserBuilder, ParserInput, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Word};

/// DataFusion takes minutes over a longer expression, and at some length overflows the stack.
const MOST_TOKENS: usize = 50_000;

/// The SQL dialect that `context` is set to.
pub fn dialect(context: &SessionContext) -> Result<Box<dyn Dialect>> {
    let name = context.copied_config().options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("unsupported SQL dialect {name}"))
}

/// The tokens of SQL text. Windows editors start a file with a byte-order mark, which is dropped.
pub fn tokenize(dialect: &dyn Dialect, sql: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokenizer = Tokenizer::new(dialect, sql.trim_start_matches('\u{feff}'));
    Ok(tokenizer
        .tokenize_with_location()
        .map_err(ParserError::from)?)
}

/// Splits text, or its tokens, into statements.
pub fn parse<'a>(
    context: &SessionContext,
    sql: impl Into<ParserInput<'a>>,
) -> Result<VecDeque<Statement>> {
    let depth = context.copied_config().options().sql_parser.recursion_limit;
    let dialect = dialect(context)?;
    let tokens = match sql.into() {
        ParserInput::Sql(text) => tokenize(&*dialect, text)?,
        ParserInput::Tokens(tokens) => tokens,
    };
    check_length(&tokens)?;
    DFParserBuilder::new(tokens)
        .with_dialect(&*dialect)
        .with_recursion_limit(depth.get())
        .build()?
        .parse_statements()
}

/// The parser limits nesting, but a chain of operators makes a tree as deep as it is long.
fn check_length(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut length, mut starts) = (0, Vec::new());
    for token in tokens {
        match &token.token {
            Token::Whitespace(_) => {}
            Token::LParen | Token::LBracket | Token::LBrace => starts.push(length),
            Token::RParen | Token::RBracket | Token::RBrace => {
                length = starts.pop().unwrap_or(0) + 1
            }
            Token::Comma
            | Token::SemiColon
            | Token::Word(Word {
                keyword: Keyword::WHEN,
                ..
            }) => {
                length = starts.last().copied().unwrap_or(0);
            }
            _ => length += 1,
        }
        if length > MOST_TOKENS {
            return plan_err!(
                "an expression has over {MOST_TOKENS} tokens{}: use IN, or a join, for a long chain of conditions",
                token.span.start
            );
        }
    }
    Ok(())
}

/// Plans a query. Statements such as `CREATE TABLE` and `SET` take effect here.
pub async fn plan(context: &SessionContext, statement: Statement) -> Result<DataFrame> {
    let plan = context.state().statement_to_plan(statement).await?;
    context.execute_logical_plan(plan).await
}

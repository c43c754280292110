//! SQL text that holds several statements, as the shell, sqllogictest files and Python take it.

use std::collections::VecDeque;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::{DFParserBuilder, ParserInput, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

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
    // The length at which the items within these brackets start, and the longest so far.
    let (mut length, mut start, mut longest, mut outer) = (0, 0, 0, Vec::new());
    for token in tokens {
        let keyword = match &token.token {
            Token::Word(word) => word.keyword,
            _ => Keyword::NoKeyword,
        };
        match (&token.token, keyword) {
            (Token::Whitespace(_), _) => {}
            (Token::SemiColon, _) => (length, start, longest, outer) = (0, 0, 0, Vec::new()),
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, Keyword::CASE) => {
                outer.push((start, longest));
                (start, longest) = (length, length);
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, Keyword::END) => {
                length = longest + 1;
                (start, longest) = outer.pop().unwrap_or_default();
            }
            (Token::Comma, _) | (_, Keyword::WHEN) => length = start,
            (_, Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT) => {
                start += 2;
                length = start;
            }
            _ => length += 1,
        }
        longest = longest.max(length);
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

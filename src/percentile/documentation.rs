//! What the SQL reference says about each function.

use std::sync::LazyLock;

use datafusion::logical_expr::{DocSection, Documentation};

use super::call::Kind;
use super::scalar::Reading;

const SECTION: DocSection = DocSection {
    include: true,
    label: "Percentiles",
    description: Some(
        "[Percentiles](percentiles.md) gives the guarantees, the types and the digest's format.",
    ),
};

const ARGUMENTS: [(&str, &str); 8] = [
    (
        "x",
        "A float, integer, decimal, date, time, timestamp or duration.",
    ),
    (
        "weight",
        "How many times the row counts: a whole number. Zero or NULL skips the row.",
    ),
    (
        "digest",
        "A result of `tdigest`, `tdigest_weighted`, `tdigest_merge` or `tdigest_from_bytes`.",
    ),
    (
        "p",
        "A fraction from 0 to 1, or a list of them, which gives a list.",
    ),
    (
        "low",
        "The fraction of the rows to leave out at the bottom.",
    ),
    (
        "high",
        "The fraction above which rows are left out. It must exceed `low`.",
    ),
    ("bytes", "The verbose encoding of a `MergingDigest`."),
    (
        "centroids",
        "The digest's size, from 10 to 10,000; 500 by default. The error falls in proportion.",
    ),
];

pub(super) fn aggregate(kind: Kind) -> Option<&'static Documentation> {
    static ALL: LazyLock<[Documentation; 5]> =
        LazyLock::new(|| Kind::REGISTERED.map(describe_aggregate));
    ALL.get(Kind::REGISTERED.iter().position(|&other| other == kind)?)
}

pub(super) fn scalar(reading: Reading) -> Option<&'static Documentation> {
    static ALL: LazyLock<[Documentation; 6]> = LazyLock::new(|| Reading::ALL.map(describe_scalar));
    ALL.get(Reading::ALL.iter().position(|&other| other == reading)?)
}

fn describe_aggregate(kind: Kind) -> Documentation {
    let (description, example) = match kind {
        Kind::Percentile | Kind::Median => (
            "Approximates NumPy's `linear` quantile of the values that are not NULL. `p` must be a constant.",
            "SELECT service, approx_percentile(latency, [0.5, 0.99]) FROM requests GROUP BY service;",
        ),
        Kind::WeightedPercentile => (
            "`approx_percentile` with each row repeated `weight` times.",
            "SELECT approx_percentile_weighted(price, quantity, 0.5) FROM trades;",
        ),
        Kind::Digest => (
            "Summarises the values that are not NULL as a digest, a struct that can be stored and merged.",
            "CREATE TABLE hourly AS SELECT hour, tdigest(latency) AS digest FROM requests GROUP BY hour;",
        ),
        Kind::WeightedDigest => (
            "`tdigest` with each row repeated `weight` times.",
            "SELECT tdigest_weighted(price, quantity) FROM trades;",
        ),
        Kind::Merge => (
            "The digest of all the digests' rows, with as many centroids as the largest has.",
            "SELECT tdigest_percentile(tdigest_merge(digest), 0.99) FROM hourly;",
        ),
    };
    describe(kind.syntax(), description, example)
}

fn describe_scalar(reading: Reading) -> Documentation {
    let (description, example) = match reading {
        Reading::Percentile => (
            "The value at `p`, which may vary by row.",
            "tdigest_percentile(digest, [0.5, 0.99])",
        ),
        Reading::Rank => (
            "The share of the rows that do not exceed `x`, which is cast to the digest's type.",
            "tdigest_rank(digest, 250)",
        ),
        Reading::TrimmedMean => (
            "The mean, as Float64, of the rows between two fractions. The digest must hold numbers.",
            "tdigest_trimmed_mean(digest, 0.05, 0.95)",
        ),
        Reading::Count => (
            "The number of rows, with their weights.",
            "tdigest_count(digest)",
        ),
        Reading::ToBytes => (
            "The digest as Java's `MergingDigest.asBytes` writes it. NaN and infinities are refused.",
            "tdigest_to_bytes(digest)",
        ),
        Reading::FromBytes => (
            "A digest of Float64 from bytes that Java's `MergingDigest.asBytes` wrote. NULL if it has no rows.",
            "tdigest_from_bytes(tdigest_to_bytes(digest))",
        ),
    };
    describe(
        reading.syntax(),
        description,
        &format!("SELECT {example} FROM hourly;"),
    )
}

fn describe(syntax: &str, description: &str, example: &str) -> Documentation {
    let mut builder = Documentation::builder(SECTION, description, syntax);
    for word in syntax
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .skip(1)
    {
        if let Some((name, text)) = ARGUMENTS.into_iter().find(|argument| argument.0 == word) {
            builder = builder.with_argument(name, text);
        }
    }
    builder
        .with_sql_example(format!("```sql\n{example}\n```"))
        .build()
}

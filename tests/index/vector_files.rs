//! `NPY` and `FVECS` tables over files written here byte by byte.

use std::fs;
use std::path::Path;

use datafusion::prelude::SessionContext;
use rand::prelude::*;

use super::damage::mutated;
use super::{numbers, refusal};
use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.test("vector_files::every_layout_is_read", every_layout_is_read);
    suite.test("vector_files::a_folder_is_one_table", a_folder_is_one_table);
    suite.test("vector_files::faults_are_named", faults_are_named);
    suite.test("vector_files::damage_does_no_harm", damage_does_no_harm);
}

fn npy(descr: &str, fortran: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}");
    [
        b"\x93NUMPY\x01\x00\x76\x00",
        format!("{header:117}\n").as_bytes(),
        values,
    ]
    .concat()
}

fn bytes<const N: usize>(values: &[i32], each: impl Fn(i32) -> [u8; N]) -> Vec<u8> {
    values.iter().copied().flat_map(each).collect()
}

/// Each holds the vectors (1, 2, 3) and (4, 5, 6).
fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let (values, float) = (&[1, 2, 3, 4, 5, 6], |x: i32| (x as f32).to_le_bytes());
    let (int, byte) = (i32::to_le_bytes, |x: i32| [x as u8]);
    let half = |x: i32| half::f16::from_f32(x as f32).to_le_bytes();
    let header = b"{\"shape\": (2L, 3L), \"fortran_order\": False, \"descr\": \"<f4\"}\n";
    vec![
        (
            "single.npy",
            npy("'<f4'", "False", "(2, 3)", &bytes(values, float)),
        ),
        (
            "half.npy",
            npy("'<f2'", "False", "(2, 1, 3)", &bytes(values, half)),
        ),
        (
            "column.npy",
            npy("'<f4'", "False", "(1, 2, 3, 1)", &bytes(values, float)),
        ),
        (
            "big.npy",
            npy(
                "'>f8'",
                "False",
                "(2, 3)",
                &bytes(values, |x| f64::from(x).to_be_bytes()),
            ),
        ),
        (
            "fortran.npy",
            npy("'<i4'", "True", "(2, 3)", &bytes(&[1, 4, 2, 5, 3, 6], int)),
        ),
        (
            "bytes.npy",
            npy("'|u1'", "False", "(2, 3)", &bytes(values, byte)),
        ),
        (
            "second.npy",
            [
                b"\x93NUMPY\x02\x00",
                &int(header.len() as i32)[..],
                header,
                &bytes(values, float),
            ]
            .concat(),
        ),
        (
            "a.fvecs",
            [
                int(3).to_vec(),
                bytes(&values[..3], float),
                int(3).to_vec(),
                bytes(&values[3..], float),
            ]
            .concat(),
        ),
        ("a.bvecs", vec![3, 0, 0, 0, 1, 2, 3, 3, 0, 0, 0, 4, 5, 6]),
        ("a.ivecs", bytes(&[3, 1, 2, 3, 3, 4, 5, 6], int)),
        (
            "a.fbin",
            [bytes(&[2, 3], int), bytes(values, float)].concat(),
        ),
        (
            "a.u8bin",
            [bytes(&[2, 3], int), bytes(values, byte)].concat(),
        ),
        ("a.ibin", [bytes(&[2, 3], int), bytes(values, int)].concat()),
        (
            "truth.ibin",
            [
                bytes(&[2, 3], int),
                bytes(values, int),
                bytes(values, float),
            ]
            .concat(),
        ),
    ]
}

fn create(path: &Path) -> String {
    let is_vecs = path.extension().is_some_and(|extension| extension != "npy");
    let format = if is_vecs { "FVECS" } else { "NPY" };
    format!(
        "CREATE OR REPLACE EXTERNAL TABLE t STORED AS {format} LOCATION '{}'",
        path.display()
    )
}

/// Each value, plus 100 times its row's id.
async fn values(context: &SessionContext) -> Result<Vec<i64>> {
    numbers(
        context,
        "SELECT 100 * id + unnest(vector)::INT FROM (SELECT * FROM t ORDER BY id LIMIT 99)",
    )
    .await
}

async fn every_layout_is_read() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    for (name, bytes) in samples() {
        let path = folder.path().join(name);
        fs::write(&path, bytes)?;
        query(&context, &create(&path)).await?;
        assert_eq!(values(&context).await?, [1, 2, 3, 104, 105, 106], "{name}");
    }
    let path = folder.path().join("one.npy");
    fs::write(&path, npy("'|b1'", "False", "(3,)", &[1, 0, 1]))?;
    query(&context, &create(&path)).await?;
    assert_eq!(values(&context).await?, [1, 0, 1]);
    fs::write(&path, npy("'|b1'", "False", "(0, 3)", &[]))?;
    assert_eq!(values(&context).await?, [0; 0]);
    Ok(())
}

async fn a_folder_is_one_table() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let rows = Vec::from_iter(0..30_000);
    for (name, fortran, rows) in [
        ("0.npy", "False", &rows[..20_000]),
        ("1.npy", "True", &rows[20_000..]),
    ] {
        let values = match fortran {
            "True" => rows.repeat(2),
            _ => rows.iter().flat_map(|&row| [row; 2]).collect(),
        };
        let file = npy(
            "'<i4'",
            fortran,
            &format!("({}, 2)", rows.len()),
            &bytes(&values, i32::to_le_bytes),
        );
        fs::write(folder.path().join(name), file)?;
    }
    fs::write(folder.path().join("README"), "not vectors")?;
    for location in ["", "*.npy"] {
        let sql = format!(
            "CREATE OR REPLACE EXTERNAL TABLE t STORED AS NPY LOCATION '{}/{location}'",
            folder.path().display()
        );
        query(&context, &sql).await?;
        assert_eq!(
            numbers(
                &context,
                "SELECT count(*) FROM t WHERE vector[1] = id AND vector[2] = id"
            )
            .await?,
            [30_000]
        );
    }
    assert_eq!(
        numbers(
            &context,
            "SELECT count(*) FROM (SELECT * FROM t LIMIT 20001)"
        )
        .await?,
        [20_001]
    );
    query(&context, &super::create("memory://ix", "'from' 't'")).await?;
    assert_eq!(
        numbers(
            &context,
            "SELECT id FROM ann_search(ix, vector, [25000, 25000], k => 1, recall => 1)"
        )
        .await?,
        [25_000]
    );

    fs::write(
        folder.path().join("2.npy"),
        npy("'|u1'", "False", "(1, 2)", &[1, 2]),
    )?;
    assert!(
        refusal(&context, "SELECT * FROM t")
            .await
            .contains("2.npy holds FixedSizeList(2 x UInt8)")
    );
    Ok(())
}

async fn faults_are_named() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let int = i32::to_le_bytes;
    for (name, bytes, fault) in [
        (
            "a.npy",
            npy("'|O'", "False", "(2,)", &[]),
            "holds Python objects",
        ),
        (
            "a.npy",
            npy("[('x', '<f4')]", "False", "(2,)", &[]),
            "holds records",
        ),
        (
            "a.npy",
            npy("'<U3'", "False", "(2,)", &[]),
            "holds values of type '<U3'",
        ),
        (
            "a.npy",
            npy("'<f4'", "False", "(2, 3, 4)", &[0; 96]),
            "has the shape (2,3,4)",
        ),
        (
            "a.npy",
            npy("'<f4'", "False", "(2, 3)", &[0; 23]),
            "has 151 bytes, but 2 vectors of 3 Float32 values take 152",
        ),
        (
            "a.npy",
            npy("'<f8'", "False", "(4611686018427387904, 4)", &[]),
            "has 128 bytes",
        ),
        ("a.npy", b"PK\x03\x04".to_vec(), "is a zip archive"),
        (
            "a.npy",
            b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(),
            "has a damaged header",
        ),
        (
            "a.npy",
            b"\x93NUMPY\x04\x00\0\0\0\0".to_vec(),
            "has format version 4",
        ),
        ("a.fvecs", Vec::new(), "has 0 bytes"),
        (
            "a.fvecs",
            bytes(&[-1, 0], int),
            "says that its vectors have 4294967295 values",
        ),
        ("a.fvecs", bytes(&[2, 0, 0, 2, 0], int), "has 20 bytes"),
        (
            "a.fbin",
            bytes(&[1_000_000_000, 96, 0], int),
            "has 12 bytes",
        ),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, bytes)?;
        let message = refusal(&context, &create(&path)).await;
        assert!(message.contains(&format!("{name} {fault}")), "{message}");
    }
    let path = folder.path().join("a.ivecs");
    fs::write(&path, bytes(&[1, 7, 3, 7, 7, 7], int))?;
    query(&context, &create(&path)).await?;
    assert!(
        refusal(&context, "SELECT * FROM t")
            .await
            .contains("a.ivecs is damaged: vector 1")
    );
    Ok(())
}

/// These files have no checksum, so a changed one may be read. It never gives more values than it has bytes.
async fn damage_does_no_harm() -> Result {
    let (folder, context, mut rng) = (
        tempfile::tempdir()?,
        Device::CPU.context(),
        StdRng::seed_from_u64(5),
    );
    for (name, bytes) in samples() {
        let path = folder.path().join(name);
        for _ in 0..100 {
            let bytes = mutated(&bytes, &mut rng);
            fs::write(&path, &bytes)?;
            let read = async {
                query(&context, &create(&path)).await?;
                query(&context, "SELECT unnest(vector) FROM t").await
            };
            match read.await {
                Ok(values) => assert!(values.num_rows() <= bytes.len()),
                Err(error) => assert!(error.message().unwrap().contains(name), "{error:?}"),
            }
        }
    }
    Ok(())
}

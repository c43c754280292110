//! Files of an index that are cut short, altered, missing or from a later release.

use std::fs;
use std::path::Path;

use rand::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{create, files, ids, line, refusal};
use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.test("index::damage_names_the_file", damage_names_the_file);
    suite.test(
        "index::a_newer_format_is_refused",
        a_newer_format_is_refused,
    );
    suite.test("index::forged_files_do_no_harm", forged_files_do_no_harm);
}

const LAST_MANIFEST: &str = "manifests/00000000000000000003.json";

/// An index with every kind of file, and none that it does not need.
async fn sample() -> Result<TempDir> {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let options = format!(
        "'from' '{}', 'algorithm' 'cagra', 'grace_seconds' '0'",
        line(0, 600)
    );
    query(&context, &create(&folder, &options)).await?;
    query(&context, &format!("INSERT INTO ix {}", line(600, 610))).await?;
    query(&context, "DELETE FROM ix WHERE id % 10 = 0").await?;
    Ok(folder)
}

/// Other bytes: fewer, more, or as many with a few changed.
pub fn mutated(bytes: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut changed = bytes.to_vec();
    while changed == bytes {
        // Headers are at the start, so that gets half of the changes.
        let end = if rng.random() {
            bytes.len()
        } else {
            bytes.len().min(400)
        };
        let place = rng.random_range(0..end);
        match rng.random_range(0..6) {
            0 => changed.truncate(place),
            1 => changed.extend(rng.random::<[u8; 3]>()),
            2 => changed[place..]
                .iter_mut()
                .take(4)
                .for_each(|byte| *byte = 0xff),
            3 => changed[place] = rng.random(),
            _ => changed[place] ^= 1 << rng.random_range(0..8),
        }
    }
    changed
}

async fn damage_names_the_file() -> Result {
    let (folder, context, mut rng) = (
        sample().await?,
        Device::CPU.context(),
        StdRng::seed_from_u64(1),
    );
    let (open, manifest) = (create(&folder, ""), folder.path().join(LAST_MANIFEST));
    for file in files(&folder.path().join("data")).iter().chain([&manifest]) {
        let (name, bytes) = (file.file_name().unwrap().to_string_lossy(), fs::read(file)?);
        for _ in 0..40 {
            fs::write(file, mutated(&bytes, &mut rng))?;
            let message = refusal(&context, &open).await;
            assert!(message.contains(&*name), "{message}");
        }
        if *file != manifest {
            fs::remove_file(file)?;
            assert!(refusal(&context, &open).await.contains(&*name));
        }
        fs::write(file, bytes)?;
    }
    query(&context, &open).await?;
    assert_eq!(ids(&context).await?.len(), 549);
    Ok(())
}

async fn a_newer_format_is_refused() -> Result {
    let (folder, context) = (sample().await?, Device::CPU.context());
    query(&context, &create(&folder, "")).await?;
    let next = "00000000000000000004.json";
    fs::write(
        folder.path().join("manifests").join(next),
        "{\"vector_index_format\":2,\"other\":1}\n\0",
    )?;
    let before = files(folder.path());
    for sql in ["SELECT * FROM ix", "DELETE FROM ix", &create(&folder, "")] {
        let message = refusal(&context, sql).await;
        assert!(
            message.contains(next) && message.contains("format version 2"),
            "{message}"
        );
    }
    assert_eq!(files(folder.path()), before);
    Ok(())
}

fn write_manifest(folder: &Path, body: &Value) -> Result {
    let body = body.to_string();
    let header = json!({"vector_index_format": 1, "crc32": crc32fast::hash(body.as_bytes())});
    Ok(fs::write(
        folder.join(LAST_MANIFEST),
        format!("{header}\n{body}"),
    )?)
}

/// The JSON pointer of every value in `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => (0..)
            .map(|index: usize| index.to_string())
            .zip(items)
            .collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| (key.clone(), field))
            .collect(),
        _ => Vec::new(),
    };
    let below = children
        .into_iter()
        .flat_map(|(key, child)| pointers(child, &format!("{at}/{key}")));
    below.chain([at.to_owned()]).collect()
}

/// With its checksum mended, a changed file may well be an index of other rows. It must give an error or an
/// answer, and neither a crash nor a huge allocation.
async fn forged_files_do_no_harm() -> Result {
    let (folder, context, mut rng) = (
        sample().await?,
        Device::CPU.context(),
        StdRng::seed_from_u64(2),
    );
    let text = fs::read_to_string(folder.path().join(LAST_MANIFEST))?;
    let manifest: Value = serde_json::from_str(text.split_once('\n').unwrap().1)?;
    let pointers = pointers(&manifest, "");
    let stored = Vec::from_iter(
        pointers
            .iter()
            .filter_map(|pointer| pointer.strip_suffix("/crc32")),
    );
    let originals: Vec<_> = (files(&folder.path().join("data")).into_iter())
        .map(|file| (fs::read(&file).unwrap(), file))
        .collect();
    let mut refused = 0;
    for round in 0..500 {
        let mut forged = manifest.clone();
        if round % 4 == 0 {
            let [to, from] = [(); 2].map(|()| pointers.choose(&mut rng).unwrap());
            let values = [
                json!(0),
                json!(u32::MAX),
                json!(u64::MAX),
                json!("../x"),
                json!([]),
                Value::Null,
                manifest.pointer(from).unwrap().clone(),
            ];
            *forged.pointer_mut(to).unwrap() = values.choose(&mut rng).unwrap().clone();
        } else {
            let entry = forged
                .pointer_mut(stored.choose(&mut rng).unwrap())
                .unwrap();
            let file = folder
                .path()
                .join("data")
                .join(entry["name"].as_str().unwrap());
            let bytes = mutated(&fs::read(&file)?, &mut rng);
            (entry["bytes"], entry["crc32"]) = (json!(bytes.len()), json!(crc32fast::hash(&bytes)));
            fs::write(file, bytes)?;
        }
        write_manifest(folder.path(), &forged)?;
        if query(&context, &create(&folder, "")).await.is_ok() {
            for algorithm in ["exact", "ivf", "cagra"] {
                let search = format!(
                    "SELECT * FROM ann_search(ix, v, [300.5, 0], k => 20, algorithm => '{algorithm}')"
                );
                assert!(
                    query(&context, &search)
                        .await
                        .map_or(0, |found| found.num_rows())
                        <= 20
                );
            }
        } else {
            refused += 1;
        }
        originals
            .iter()
            .try_for_each(|(bytes, file)| fs::write(file, bytes))?;
    }
    assert!((100..500).contains(&refused), "{refused} were refused");
    Ok(())
}

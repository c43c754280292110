//! Columns of numbers, in batches, read where they lie. NaN is a missing value.

use std::ops::Range;

use crate::Result;
use crate::device::{Buffer, Stream};
use crate::primitives::buckets::offsets_of;
use crate::vectors::Values;

pub struct Table<'a> {
    batches: Vec<Vec<Values<'a>>>,
    starts: Vec<usize>,
    columns: usize,
}

impl<'a> Table<'a> {
    /// Each batch has the same number of columns, at least one, all of one length.
    pub fn new(batches: Vec<Vec<Values<'a>>>) -> Self {
        let columns = batches.first().map_or(0, Vec::len);
        let is_regular = |batch: &Vec<Values>| {
            batch.len() == columns && batch.iter().all(|column| column.len() == batch[0].len())
        };
        assert!(batches.iter().all(is_regular));
        let starts = offsets_of(
            &batches
                .iter()
                .map(|batch| batch[0].len())
                .collect::<Vec<_>>(),
        );
        Self {
            batches,
            starts,
            columns,
        }
    }

    pub fn rows(&self) -> usize {
        self.starts[self.batches.len()]
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Whether single precision holds every value exactly.
    pub(super) fn is_single(&self) -> bool {
        self.batches
            .iter()
            .flatten()
            .all(|column| column.element().fits_f32())
    }

    /// Fills `values` from a column, starting at row `start`.
    pub(super) fn read(&self, column: usize, start: usize, values: &mut [f64]) {
        self.visit(column, start, values, |part, values| part.write_f64(values));
    }

    /// The values of a column at the ascending `rows`.
    pub(super) fn gather(
        &self,
        column: usize,
        rows: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = f64> {
        let mut batch = 0;
        rows.map(move |row| {
            batch += self.starts[batch + 1..]
                .iter()
                .take_while(|&&start| start <= row)
                .count();
            let (offset, mut value) = (row - self.starts[batch], [0.0]);
            match self.batches[batch][column] {
                Values::F32(values) => value[0] = values[offset].into(),
                Values::F64(values) => value[0] = values[offset],
                other => other.slice(offset..offset + 1).write_f64(&mut value),
            }
            value[0]
        })
    }

    /// The `rows` of all columns, one column after another, as floats or doubles.
    pub(super) fn upload(
        &self,
        stream: &Stream,
        rows: Range<usize>,
        is_single: bool,
    ) -> Result<Buffer<u8>> {
        let (len, width) = (rows.len(), if is_single { 4 } else { 8 });
        let buffer = stream.alloc(len * self.columns * width)?;
        stream.upload_with(
            &buffer,
            0..buffer.len(),
            8,
            |start, mut bytes: &mut [u8]| {
                let mut at = start / width;
                while !bytes.is_empty() {
                    let (column, row, part);
                    (column, row) = (at / len, at % len);
                    (part, bytes) = bytes.split_at_mut(bytes.len().min((len - row) * width));
                    at += part.len() / width;
                    match is_single {
                        true => self.visit(
                            column,
                            rows.start + row,
                            bytemuck::cast_slice_mut(part),
                            write_f32,
                        ),
                        false => {
                            self.read(column, rows.start + row, bytemuck::cast_slice_mut(part))
                        }
                    }
                }
            },
        )?;
        Ok(buffer)
    }

    /// One whole column, as doubles.
    pub(super) fn upload_column(&self, stream: &Stream, column: usize) -> Result<Buffer<f64>> {
        let buffer = stream.alloc(self.rows())?;
        stream.upload_with(&buffer, 0..buffer.len(), 1, |start, values| {
            self.read(column, start, values)
        })?;
        Ok(buffer)
    }

    fn visit<T>(
        &self,
        column: usize,
        mut start: usize,
        mut values: &mut [T],
        write: impl Fn(Values, &mut [T]),
    ) {
        let mut batch = self.starts.partition_point(|&first| first <= start) - 1;
        while !values.is_empty() {
            let (offset, part);
            offset = start - self.starts[batch];
            (part, values) = values.split_at_mut(values.len().min(self.starts[batch + 1] - start));
            write(
                self.batches[batch][column].slice(offset..offset + part.len()),
                part,
            );
            start += part.len();
            batch += 1;
        }
    }
}

fn write_f32(from: Values, to: &mut [f32]) {
    if let Values::F32(from) = from {
        return to.copy_from_slice(from);
    }
    let mut wide = [0.0; 256];
    for (index, to) in to.chunks_mut(256).enumerate() {
        from.slice(index * 256..index * 256 + to.len())
            .write_f64(&mut wide[..to.len()]);
        to.iter_mut()
            .zip(wide)
            .for_each(|(to, value)| *to = value as f32);
    }
}

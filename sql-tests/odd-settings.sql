-- Every .slt file runs a second time after these statements, and must give the same answers.
-- A file too large for batches of one row sets the batch size itself.
SET datafusion.execution.batch_size = 1;
SET datafusion.execution.target_partitions = 7;
SET cuda.memory_limit = '64M';

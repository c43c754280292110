-- Percentiles cannot be averaged, but digests can be merged. Save one for each hour and service, and
-- any later question about any span of time needs only those. This writes hourly-digests.parquet.
--
--   datafusion-cuda -f examples/hourly-digests.sql

-- Three days of made-up requests, twenty a second. Checkout is slow on the second afternoon.
CREATE VIEW requests AS
SELECT at, service,
       20 / power(1 - random(), 0.4)
          * CASE WHEN service = 'checkout' AND at BETWEEN '2026-03-02 13:00:00' AND '2026-03-02 17:00:00'
                 THEN 6 ELSE 1 END AS latency_ms
FROM (SELECT to_timestamp_millis(1772323200000 + value * 50) AS at,
             ['checkout', 'login', 'search'][value % 3 + 1] AS service
      FROM range(3 * 24 * 3600 * 20));

-- Read the requests once.
COPY (
  SELECT date_trunc('hour', at) AS hour, service, tdigest(latency_ms) AS latency
  FROM requests
  GROUP BY hour, service
) TO 'hourly-digests.parquet';

-- Roll the hours up by day and service.
SELECT day, service,
       tdigest_count(latency) AS requests,
       round(tdigest_percentile(latency, 0.5), 1) AS p50,
       round(tdigest_percentile(latency, 0.99), 1) AS p99,
       round(100 * tdigest_rank(latency, 200), 2) AS percent_under_200_ms
FROM (SELECT hour::DATE AS day, service, tdigest_merge(latency) AS latency
      FROM 'hourly-digests.parquet'
      GROUP BY day, service)
ORDER BY day, service;

-- Latency percentiles for each service, over ten million made-up requests.
--
--   datafusion-cuda -f examples/percentiles.sql

CREATE VIEW requests AS
SELECT ['checkout', 'login', 'search'][value % 3 + 1] AS service,
       (value % 3 + 1) * 20 / power(1 - random(), 0.4) AS latency_ms
FROM range(10000000);

SELECT service,
       count(*) AS requests,
       approx_percentile(latency_ms, [0.5, 0.9, 0.99])::DECIMAL(9, 1)[] AS p50_p90_p99
FROM requests
GROUP BY service
ORDER BY service;

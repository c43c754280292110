-- Which cities have similar rainy seasons, and how far apart are they?
-- Rainfall is a rough figure in millimetres for each quarter of the year.
CREATE TABLE cities AS
SELECT name, [radians(latitude), radians(longitude)] AS place, to_vector(rain) AS rain
FROM (VALUES
  ('Lisbon', 38.72, -9.14, '[260, 130, 45, 350]'),
  ('San Francisco', 37.77, -122.42, '[310, 60, 5, 210]'),
  ('Mumbai', 19.08, 72.88, '[5, 520, 1750, 110]'),
  ('Dakar', 14.72, -17.47, '[5, 10, 370, 30]'),
  ('London', 51.51, -0.13, '[145, 135, 150, 190]')
) AS t(name, latitude, longitude, rain);

-- Hellinger's distance compares the shape of the year, whatever the total.
SELECT b.name,
       round(hellinger_distance(a.rain, b.rain), 3) AS seasons,
       round(6371 * haversine_distance(a.place, b.place)) AS km
FROM cities a, cities b
WHERE a.name = 'Mumbai' AND b.name <> a.name
ORDER BY seasons;

-- The whole matrix, with its columns in the order of the names.
SELECT name, distances
FROM pairwise_distances(cities, rain, cities, rain, name, metric => 'hellinger')
ORDER BY name;

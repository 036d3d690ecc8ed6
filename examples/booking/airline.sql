-- A made-up airline's flights on one day, with times in UTC.
CREATE TABLE flights (
    id TEXT PRIMARY KEY, origin TEXT, destination TEXT, departs TEXT, arrives TEXT, usd INTEGER, seats INTEGER
);
CREATE TABLE seats (
    ref INTEGER PRIMARY KEY AUTOINCREMENT,
    flight TEXT NOT NULL REFERENCES flights,
    traveller TEXT NOT NULL,
    status TEXT NOT NULL CHECK (status IN ('held', 'booked', 'released', 'cancelled')),
    hold_key TEXT UNIQUE
);
CREATE TABLE payments (key TEXT PRIMARY KEY, usd INTEGER NOT NULL);

INSERT INTO flights VALUES
    ('PB100', 'LIS', 'FRA', '07:00', '10:00', 180, 3),
    ('PB210', 'FRA', 'OSL', '11:00', '13:00', 150, 2),
    ('PB300', 'LIS', 'OSL', '09:30', '13:40', 390, 3),
    ('PB220', 'FRA', 'CPH', '12:00', '13:30', 120, 3),
    ('PB410', 'CPH', 'OSL', '15:00', '16:10', 110, 3),
    ('PB290', 'FRA', 'OSL', '19:00', '21:00', 140, 3);

INSERT INTO seats (flight, traveller, status) VALUES
    ('PB100', 'Ada', 'booked'),
    ('PB210', 'Grace', 'booked'),
    ('PB210', 'Edsger', 'booked');

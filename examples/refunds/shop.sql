CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, tenant TEXT, email TEXT, usd INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER, usd INTEGER, reversed INTEGER);

INSERT OR IGNORE INTO orders VALUES
    (1, 'acme', 'ann@example.com', 900),
    (2, 'acme', 'nobody', 80),
    (3, 'trial', 'bo@example.com', 500),
    (17, 'acme', 'cy@example.com', 40),
    (18, 'acme', 'cy@example.com', 25);

CREATE TABLE stock (units integer NOT NULL CONSTRAINT in_stock CHECK (units >= 0));
INSERT INTO stock VALUES (10);

CREATE TABLE orders (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    email text NOT NULL,
    units integer NOT NULL
);

-- What the stand-in for a mail provider was asked to send.
CREATE TABLE mail (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    recipient text NOT NULL,
    subject text NOT NULL,
    access_token text NOT NULL,
    voucher_code text
);

CREATE TABLE points (email text PRIMARY KEY, balance integer NOT NULL);

CREATE TABLE visits (id integer PRIMARY KEY);
INSERT INTO visits SELECT generate_series(1, 3000);

CREATE TABLE exported (name text NOT NULL, visit integer NOT NULL);

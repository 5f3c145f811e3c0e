//! The shop's database. An order's id is the id of the message that announces it.

use std::path::PathBuf;
use std::time::Duration;

use apogee_client::{StoredMessage, Verdict};
use rusqlite::{Connection, OptionalExtension, Result, Transaction, TransactionBehavior, params};

/// A local transaction has this long to finish before the checker may roll it back.
const LOCAL_TRANSACTION_LIMIT: Duration = Duration::from_secs(5);

const SCHEMA: &str = "
    CREATE TABLE stock (lamps INTEGER NOT NULL CHECK (lamps >= 0));
    CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, lamps INTEGER, status TEXT, timer TEXT);
    -- The order and the checker may both try to write a row here. The key lets one of them win.
    CREATE TABLE outcomes (id TEXT PRIMARY KEY, committed INTEGER NOT NULL);
    INSERT INTO stock VALUES (10);
";

#[derive(Clone)]
pub struct Shop {
    pub path: PathBuf,
}

impl Shop {
    pub fn create(path: PathBuf) -> Result<Self> {
        let shop = Self { path };
        shop.atomically(|db| db.execute_batch(SCHEMA))?;
        Ok(shop)
    }

    /// Takes the lamps from the stock and saves the order, or does neither. `before_commit` runs last.
    pub fn place(&self, id: &str, customer: &str, lamps: u32, before_commit: impl FnOnce()) -> Result<()> {
        self.atomically(|db| {
            db.execute("INSERT INTO outcomes VALUES (?, true)", [id])?;
            db.execute("UPDATE stock SET lamps = lamps - ?", [lamps])?;
            db.execute("INSERT INTO orders VALUES (?, ?, ?, 'placed', NULL)", params![id, customer, lamps])?;
            before_commit();
            Ok(())
        })
    }

    /// What became of the local transaction behind a half message.
    pub fn check(&self, half: &StoredMessage) -> Result<Verdict> {
        // No row does not mean no order: some process may be about to commit one. "Rollback" now would leave an
        // order that nobody hears of. So wait, and then write the row ourselves, which makes that commit fail.
        let is_overdue = half.sent_at().elapsed().is_ok_and(|age| age > LOCAL_TRANSACTION_LIMIT);
        let committed = self.atomically(|db| {
            if is_overdue {
                db.execute("INSERT OR IGNORE INTO outcomes VALUES (?, false)", [half.id()])?;
            }
            db.query_row("SELECT committed FROM outcomes WHERE id = ?", [half.id()], |row| row.get(0))
                .optional()
        })?;
        Ok(match committed {
            Some(true) => Verdict::Commit,
            Some(false) => Verdict::Rollback,
            None => Verdict::Unknown,
        })
    }

    pub fn awaits_payment(&self, id: &str) -> Result<bool> {
        self.atomically(|db| {
            db.prepare("SELECT 1 FROM orders WHERE id = ? AND status = 'placed'")?.exists([id])
        })
    }

    pub fn keep_timer(&self, id: &str, handle: Option<&str>) -> Result<()> {
        self.atomically(|db| {
            db.execute("UPDATE orders SET timer = ? WHERE id = ?", params![handle, id]).map(drop)
        })
    }

    /// Marks the customer's order as paid, and returns the handle of its timer.
    pub fn pay(&self, customer: &str) -> Result<Option<String>> {
        let pay =
            "UPDATE orders SET status = 'paid' WHERE customer = ? AND status = 'placed' RETURNING timer";
        self.atomically(|db| db.query_row(pay, [customer], |row| row.get(0)))
    }

    /// Cancels the order and restocks its lamps, unless it has been paid or cancelled. Says whether it did.
    pub fn cancel(&self, id: &str) -> Result<bool> {
        let cancel =
            "UPDATE orders SET status = 'cancelled' WHERE id = ? AND status = 'placed' RETURNING lamps";
        self.atomically(|db| {
            let lamps: Option<u32> = db.query_row(cancel, [id], |row| row.get(0)).optional()?;
            db.execute("UPDATE stock SET lamps = lamps + ?", [lamps.unwrap_or(0)])?;
            Ok(lamps.is_some())
        })
    }

    pub fn summary(&self) -> Result<String> {
        let summary = "SELECT (SELECT lamps FROM stock) || ' lamps in stock; orders: '
                           || group_concat(customer || ' ' || status, ', ' ORDER BY customer) FROM orders";
        self.atomically(|db| db.query_row(summary, [], |row| row.get(0)))
    }

    fn atomically<T>(&self, work: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        tokio::task::block_in_place(|| {
            let mut connection = Connection::open(&self.path)?;
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
    }
}

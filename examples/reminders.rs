//! Reminders are scheduled, and mailed when they are due. One keeps failing and becomes a dead letter, which
//! is redriven once its cause is fixed.
//!
//! Start a server with `cargo run -- serve`, then run `cargo run --example reminders`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apogee_client::admin::{Action, Admin, HeldMessage};
use apogee_client::{Message, StoredMessage};
use tokio::sync::mpsc;

const TOPIC: &str = "reminders";
const GROUP: &str = "mailer";

#[tokio::main]
async fn main() -> Result<()> {
    let nameserver = std::env::var("NAMESRV_ADDR").unwrap_or("127.0.0.1:9876".into());
    let client = apogee_client::connect(nameserver).await?;

    // The broker keeps each one until it is due, whether or not this program still runs.
    let reminders = client.producer(TOPIC).await?;
    let mut unmailed = BTreeSet::new();
    for (person, text, millis) in [("alice", "dentist at 9", 1000), ("bob", "renew the passport", 500)] {
        let delay = Duration::from_millis(millis);
        let receipt = reminders.send(Message::new(text).key(person).delay(delay)).await?;
        println!("scheduled: {person}, in {delay:?}");
        unmailed.insert(receipt.id().to_owned());
    }

    let mail = Arc::new(MailServer { bobs_mailbox_is_full: AtomicBool::new(true) });
    let (done, mut mailed) = mpsc::unbounded_channel();
    let handler = {
        let mail = mail.clone();
        move |reminder: StoredMessage| {
            let (mail, done) = (mail.clone(), done.clone());
            async move {
                mail.send(&reminder).await?;
                anyhow::Ok(done.send(reminder.id().to_owned())?)
            }
        }
    };
    let mailer = client.consumer(TOPIC).group(GROUP).max_attempts(3);
    let mailer = mailer.backoff([100, 200].map(Duration::from_millis)).handle(8, handler).await?;

    // An operator would use `apogee dlq list mailer`, and then `apogee dlq redrive mailer --key bob`.
    let admin = client.admin();
    let letter = wait_for_dead_letter(&admin, &unmailed).await?;
    let (attempts, error) = (letter.failed_attempts(), letter.last_error().unwrap_or_default());
    println!("dead letter: after {attempts} attempts, {error}");
    mail.bobs_mailbox_is_full.store(false, Ordering::Relaxed);
    println!("redriving: bob has made room");
    admin.settle(&letter, Action::Redrive).await?;

    while !unmailed.is_empty() {
        unmailed.remove(&mailed.recv().await.context("the mailer stopped")?);
    }
    Ok(mailer.close().await?)
}

/// Stands for whatever a handler calls that can fail.
struct MailServer {
    bobs_mailbox_is_full: AtomicBool,
}

impl MailServer {
    async fn send(&self, reminder: &StoredMessage) -> Result<()> {
        let person = reminder.keys().next().context("the reminder is for nobody")?;
        if person == "bob" && self.bobs_mailbox_is_full.load(Ordering::Relaxed) {
            println!("failed: bob, attempt {}", reminder.failed_attempts() + 1);
            bail!("bob's mailbox is full");
        }
        println!("mailed: {person}, {}", String::from_utf8_lossy(reminder.body()));
        Ok(())
    }
}

/// A dead letter keeps the id that its send returned.
async fn wait_for_dead_letter(admin: &Admin, ids: &BTreeSet<String>) -> Result<HeldMessage> {
    loop {
        let mut letters = admin.dead_letters().owner(GROUP).await?;
        while let Some(letter) = letters.next().await.transpose()? {
            if ids.contains(letter.id()) {
                return Ok(letter);
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

//! A shop whose stock and orders, in SQLite, commit together with their messages, even through `kill -9`. A timer
//! cancels an order that is not paid, and payment recalls the timer.
//!
//! Start a server with `cargo run -- serve`, then run `cargo run --example orders`. It takes about 12 seconds,
//! most of them spent waiting for the broker's first check and for the timer.

mod shop;

use std::env;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use apogee_client::{Client, Consumer, Error, Message, Producer, StoredMessage, Verdict};
use rustix::process::{Signal, getpid, kill_process};
use tokio::sync::mpsc;

use crate::shop::Shop;

const TOPIC: &str = "shop-orders";
const TIME_TO_PAY: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> Result<()> {
    let client = apogee_client::connect(env::var("NAMESRV_ADDR").unwrap_or("127.0.0.1:9876".into())).await?;
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => tell_story(&client).await,
        // The story runs the program again this way, to have a process to kill.
        [path, customer, moment] => {
            let (till, _) = Till::open(&client, Shop { path: path.into() }).await?;
            till.place(customer, 3, Some(moment)).await
        }
        _ => bail!("this example takes no arguments"),
    }
}

async fn tell_story(client: &Client) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let shop = Shop::create(folder.path().join("shop.db"))?;
    let (till, mut rolled_back) = Till::open(client, shop.clone()).await?;

    till.place("ann", 2, None).await?;
    let mut events = client.consumer(TOPIC).group("shop-payments").await?;
    till.handle_next(&mut events).await?;
    till.pay("ann").await?;

    till.place("bob", 50, None).await?;

    for (customer, moment) in [("cat", "after"), ("dan", "before")] {
        let mut other = Command::new(env::current_exe()?);
        let status = tokio::task::block_in_place(|| other.arg(&shop.path).args([customer, moment]).status())?;
        ensure!(status.code().is_none(), "the process for {customer}'s order failed before it was killed");
    }
    println!("waiting for the broker to ask what became of those two");
    // Cat's order is announced after all. Then she does not pay.
    till.handle_next(&mut events).await?;
    till.handle_next(&mut events).await?;
    while rolled_back.recv().await.context("the checker is gone")? != "dan" {}

    println!("{}", shop.summary()?);
    Ok(events.close().await?)
}

struct Till {
    shop: Shop,
    producer: Producer,
}

impl Till {
    /// Also returns the customers of this run whose orders its checker rolls back, for the story to wait on.
    async fn open(client: &Client, shop: Shop) -> Result<(Self, mpsc::UnboundedReceiver<String>)> {
        let (database, (tell, rolled_back)) = (shop.clone(), mpsc::unbounded_channel());
        let opened_at = SystemTime::now();
        let checker = move |half: StoredMessage| {
            let (shop, tell) = (database.clone(), tell.clone());
            async move {
                // A database that cannot be read has not said no.
                let verdict = shop.check(&half).unwrap_or(Verdict::Unknown);
                println!("{}: the broker asks, and the checker answers {verdict:?}", customer(&half));
                if verdict == Verdict::Rollback && half.sent_at() >= opened_at {
                    let _ = tell.send(customer(&half).to_owned());
                }
                verdict
            }
        };
        Ok((Self { shop, producer: client.producer(TOPIC).checker("shop", checker).await? }, rolled_back))
    }

    /// With `dies`, the process is killed just `before` or `after` SQLite commits.
    async fn place(&self, customer: &str, lamps: u32, dies: Option<&str>) -> Result<()> {
        let reach = |moment| {
            if dies == Some(moment) {
                println!("{customer}: kill -9 {moment} the database commits");
                kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
            }
        };
        let message = Message::new(format!("{lamps} lamps")).key(customer).tag("placed");
        let placed = self.producer.transaction(message).await?;
        match self.shop.place(placed.id(), customer, lamps, || reach("before")) {
            Ok(()) => {
                reach("after");
                placed.commit().await?;
                println!("{customer}: ordered {lamps} lamps");
            }
            Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation) => {
                placed.rollback().await?;
                println!("{customer}: cannot have {lamps} lamps, so the message is rolled back");
            }
            // Whether it committed is in doubt. Dropping `placed` leaves that to the checker.
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Acts on the next event that changes something. One can come twice, or be left from an earlier run.
    async fn handle_next(&self, events: &mut Consumer) -> Result<()> {
        loop {
            let event = events.next().await.context("the consumer has ended")??;
            let customer = customer(&event);
            let news = match event.tag() {
                Some("placed") if self.shop.awaits_payment(event.id())? => {
                    let timer =
                        Message::new(event.id().to_owned()).key(customer).tag("unpaid").delay(TIME_TO_PAY);
                    self.shop.keep_timer(event.id(), self.producer.send(timer).await?.recall_handle())?;
                    Some(format!("{customer}: has {TIME_TO_PAY:?} to pay"))
                }
                Some("unpaid") if self.shop.cancel(str::from_utf8(event.body())?)? => {
                    Some(format!("{customer}: did not pay, so the order is cancelled"))
                }
                _ => None,
            };
            event.ack().await?;
            if let Some(news) = news {
                println!("{news}");
                return Ok(());
            }
        }
    }

    async fn pay(&self, customer: &str) -> Result<()> {
        let handle = self.shop.pay(customer)?.context("the order has no timer")?;
        match self.producer.recall(&handle).await {
            Ok(()) => println!("{customer}: paid, so the timer is recalled"),
            // No harm: the timer will find the order paid.
            Err(Error::TooLate { .. }) => println!("{customer}: paid just as the timer fired"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn customer(message: &StoredMessage) -> &str {
    message.keys().next().unwrap_or_default()
}

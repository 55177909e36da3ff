//! Keeps the sum of the scaled self times true to the steps' measured times.
//!
//! Few trees are timed, so their scaled sum wanders; but nearly every step is timed at its ends. The ledger holds
//! what the trees still owe the ends, and each tree pays off a part. That part is fixed before the tree is read,
//! so it favours no kind of step.

use foldhash::HashMap;

use crate::link::Weights;

/// A debt is spread over about this many trees.
const INSTALMENTS: f64 = 8.0;
const MAX_ACCOUNTS: usize = 16 * 1024;

/// A step's callsite and device.
pub(super) type AccountKey = (usize, u32);

#[derive(Default)]
struct Account {
    owed_ns: f64,
    /// What one tree usually pays in.
    usual_ns: f64,
}

#[derive(Default)]
pub(super) struct Ledger {
    accounts: HashMap<AccountKey, Account>,
    /// Negative self time that later samples of the same span are to make up for.
    deficits: HashMap<AccountKey, f64>,
}

impl Ledger {
    /// What to multiply the weights of this step's tree by. It is 1 while every step is timed in full.
    pub(super) fn factor(&self, key: AccountKey) -> f64 {
        match self.accounts.get(&key) {
            Some(Account { owed_ns, usual_ns }) if *usual_ns > 0.0 => {
                (1.0 + owed_ns / (INSTALMENTS * usual_ns)).clamp(0.125, 64.0)
            }
            _ => 1.0,
        }
    }

    /// What can be reported of a scaled self time. Around sampled steps that is too high when they were skipped and
    /// negative when one was picked, and only the sum is true. A counter cannot fall, so the negative part waits.
    pub(super) fn settle(&mut self, key: AccountKey, scaled_ns: f64) -> f64 {
        let deficit = if self.deficits.is_empty() { None } else { self.deficits.remove(&key) };
        let balance = scaled_ns + deficit.unwrap_or(0.0);
        if balance < 0.0 && self.deficits.len() < MAX_ACCOUNTS {
            self.deficits.insert(key, balance);
        }
        balance.max(0.0)
    }

    pub(super) fn book(&mut self, key: AccountKey, weights: Weights, factor: f64, step_ns: f64) {
        if self.accounts.len() == MAX_ACCOUNTS {
            self.accounts.clear();
        }
        let account = self.accounts.entry(key).or_default();
        let scaled_ns = f64::from(weights.tree) * step_ns;
        account.owed_ns += f64::from(weights.ends) * step_ns - factor * scaled_ns;
        if weights.tree > 0.0 {
            // Rising at once keeps the first sampled tree from paying a debt meant for eight.
            account.usual_ns = scaled_ns.max(account.usual_ns + (scaled_ns - account.usual_ns) / INSTALMENTS);
        }
    }
}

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
pub(super) struct Ledger(HashMap<AccountKey, Account>);

impl Ledger {
    /// What to multiply the weights of this step's tree by. It is 1 while every step is timed in full.
    pub(super) fn factor(&self, key: AccountKey) -> f64 {
        match self.0.get(&key) {
            Some(Account { owed_ns, usual_ns }) if *usual_ns > 0.0 => {
                (1.0 + owed_ns / (INSTALMENTS * usual_ns)).clamp(0.125, 64.0)
            }
            _ => 1.0,
        }
    }

    pub(super) fn book(&mut self, key: AccountKey, weights: Weights, factor: f64, step_ns: f64) {
        if self.0.len() == MAX_ACCOUNTS {
            self.0.clear();
        }
        let account = self.0.entry(key).or_default();
        let scaled_ns = f64::from(weights.tree) * step_ns;
        account.owed_ns += f64::from(weights.ends) * step_ns - factor * scaled_ns;
        if weights.tree > 0.0 {
            // Rising at once keeps the first sampled tree from paying a debt meant for eight.
            account.usual_ns = scaled_ns.max(account.usual_ns + (scaled_ns - account.usual_ns) / INSTALMENTS);
        }
    }
}

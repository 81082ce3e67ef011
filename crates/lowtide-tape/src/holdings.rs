//! Running totals of the tape's bytes by module, with a copy from the moment of the peak.

use lowtide_text::HolderKind;

/// The kinds of holder that the tape can attribute to a module.
pub(crate) const KINDS: [HolderKind; 3] =
    [HolderKind::Saved, HolderKind::Pinned, HolderKind::InUse];

#[derive(Clone, Copy, Default)]
struct Account {
    now: [u64; KINDS.len()],
    at_peak: [u64; KINDS.len()],
    changed: bool,
}

/// Taking the copy costs only as much as has changed since the last one.
#[derive(Default)]
pub(crate) struct Holdings {
    accounts: Vec<Account>,
    changed: Vec<usize>,
}

impl Holdings {
    pub fn adjust(&mut self, module: u32, kind: HolderKind, bytes: i64) {
        let module = module as usize;
        if module >= self.accounts.len() {
            self.accounts.resize(module + 1, Account::default());
        }
        let account = &mut self.accounts[module];
        if let Some(column) = KINDS.iter().position(|&own| own == kind) {
            account.now[column] = account.now[column].saturating_add_signed(bytes);
        }
        if !std::mem::replace(&mut account.changed, true) {
            self.changed.push(module);
        }
    }

    pub fn pinned(&self) -> u64 {
        let shares = self.accounts.iter().flat_map(|account| KINDS.into_iter().zip(account.now));
        shares.filter(|share| share.0 == HolderKind::Pinned).map(|share| share.1).sum()
    }

    pub fn mark_peak(&mut self) {
        for module in self.changed.drain(..) {
            let account = &mut self.accounts[module];
            (account.at_peak, account.changed) = (account.now, false);
        }
    }

    /// Module, kind and bytes, as they were at the last [`Holdings::mark_peak`].
    pub fn at_peak(&self) -> impl Iterator<Item = (u32, HolderKind, u64)> + '_ {
        let shares = (0..).zip(&self.accounts).flat_map(|(module, account)| {
            KINDS.into_iter().zip(account.at_peak).map(move |(kind, bytes)| (module, kind, bytes))
        });
        shares.filter(|share| share.2 > 0)
    }
}

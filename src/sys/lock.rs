//! Locking a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the release build, and elsewhere must not spread from one request to all.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// SPDX-License-Identifier: GPL-2.0
/* Makes each mistake that a fastpath could make, to show that the debug kernel would report it. */

#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/rcupdate.h>

static DEFINE_MUTEX(first);
static DEFINE_MUTEX(second);
static int __rcu *map;

static void lock_both(struct mutex *outer, struct mutex *inner)
{
	mutex_lock(outer);
	mutex_lock(inner);
	mutex_unlock(inner);
	mutex_unlock(outer);
}

static int __init canary_init(void)
{
	local_irq_disable();
	mutex_lock(&first);
	mutex_unlock(&first);
	local_irq_enable();

	if (rcu_dereference(map))
		return -EINVAL;

	/* Last, as lockdep then turns itself off. */
	lock_both(&first, &second);
	lock_both(&second, &first);
	return 0;
}
module_init(canary_init);

MODULE_DESCRIPTION("Sleeps with IRQs off, skips RCU and inverts two locks");
MODULE_LICENSE("GPL");

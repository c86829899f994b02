; The `system.` functions that Linux and macOS share. `interface.py` describes them.

declare i32 @usleep(i32)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)

; Yielding would forfeit a whole time slice, whereas the scheduler favours a thread that has slept.
define void @system.nap() #0 {
  call i32 @usleep(i32 20)
  ret void
}

; The stack is 8 MB, as Linux's usually is. macOS would give 512 KB.
define i1 @system.start_thread(ptr %start) #0 {
  %thread = alloca i64
  %attributes = alloca [16 x i64]
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %function = load ptr, ptr %start
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr %function, ptr %start)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

; The mutex has the first half of a monitor, and the condition variable the second.
define void @system.init_monitor(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 16
  call i32 @pthread_mutex_init(ptr %monitor, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define void @system.lock(ptr %monitor) #0 {
  call i32 @pthread_mutex_lock(ptr %monitor)
  ret void
}

define void @system.unlock(ptr %monitor) #0 {
  call i32 @pthread_mutex_unlock(ptr %monitor)
  ret void
}

define void @system.wait(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 16
  call i32 @pthread_cond_wait(ptr %condition, ptr %monitor)
  ret void
}

define void @system.notify(ptr %monitor) #0 {
  %condition = getelementptr i64, ptr %monitor, i64 16
  call i32 @pthread_cond_signal(ptr %condition)
  ret void
}

define ptr @system.allocate(i64 %bytes, i64 %alignment) #0 {
  %slot = alloca ptr
  %error = call i32 @posix_memalign(ptr %slot, i64 %alignment, i64 %bytes)
  %failed = icmp ne i32 %error, 0
  %address = load ptr, ptr %slot
  %result = select i1 %failed, ptr null, ptr %address
  ret ptr %result
}

define void @system.free(ptr %address) #0 {
  call void @free(ptr %address)
  ret void
}

define i64 @system.call_back(ptr %function) #0 {
  %result = call i64 %function()
  ret i64 %result
}

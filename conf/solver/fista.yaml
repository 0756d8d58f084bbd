# @package _global_
solver: fista

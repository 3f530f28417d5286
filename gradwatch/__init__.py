"""gradwatch"""
